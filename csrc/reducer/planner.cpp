#include "reducer/planner.h"

#include <algorithm>
#include <bit>

#include "base/digest.h"

namespace instep {
namespace {

constexpr uint64_t kLongestGap = 1024;

Event describe_plan(const Plan& plan, const Replica& replica) {
  std::vector<std::vector<std::string>> names;
  std::vector<int64_t> sizes;
  for (const Bucket& bucket : plan.buckets) {
    names.emplace_back();
    sizes.push_back(0);
    for (const size_t index : bucket.members) {
      const Param& param = replica.params()[index];
      names.back().push_back(param.name);
      sizes.back() +=
          param.tensor().numel() * static_cast<int64_t>(c10::elementSize(param.grad_dtype()));
    }
  }
  return {"plan",
          cat("planned ", count_of(sizes.size(), "bucket"), ", of ", list_of(sizes), " bytes"),
          {{"buckets", names}, {"bytes", sizes}}};
}

}  // namespace

bool Planner::replan(const Replica& replica, std::span<const size_t> limits) {
  const std::vector<Param>& params = replica.params();
  std::vector<ReadyOrder> ready_orders = shared_.ready_orders;
  if (ready_orders.size() != params.size()) ready_orders.assign(params.size(), 0);
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].expects_sparse || params[i].is_delayed) ready_orders[i] = kLate;
  }
  Plan plan = make_plan(replica.planned_items(), ready_orders, limits);
  if (plan == plan_) return false;
  plan_ = std::move(plan);
  digest_ = plan_.early_buckets;
  for (const Bucket& bucket : plan_.buckets) digest_ = mix(digest_, digest_of(bucket.members));
  log_.record(describe_plan(plan_, replica));
  return true;
}

bool Planner::learn_if_due(Communicator& comm, const Replica& replica, bool only_once) {
  arrivals_.end_step();
  const uint64_t steps = ++shared_.steps;
  const bool is_due = std::has_single_bit(steps) || steps % kLongestGap == 0;
  if (shared_.rebuilds > 0 && (only_once || !is_due)) return false;
  ++shared_.rebuilds;
  // A bucket can go only when the last rank has it.
  std::vector<ReadyOrder>& orders = shared_.ready_orders;
  orders.assign(replica.params().size(), 0);
  for (const std::vector<ReadyOrder>& theirs : comm.gather(arrivals_.take_ready_orders())) {
    std::ranges::transform(orders, theirs, orders.begin(),
                           [](ReadyOrder a, ReadyOrder b) { return std::max(a, b); });
  }
  return true;
}

}  // namespace instep
