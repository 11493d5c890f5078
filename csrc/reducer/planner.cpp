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

bool Planner::replan(const Replica& replica) {
  const std::vector<Param>& params = replica.params();
  std::vector<ReadyOrder> ready_orders = ready_orders_.size() == params.size()
                                             ? ready_orders_
                                             : std::vector<ReadyOrder>(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].expects_sparse || params[i].is_delayed) ready_orders[i] = kLate;
  }
  Plan plan = make_plan(replica.planned_items(), ready_orders, limits_);
  if (plan == plan_) return false;
  plan_ = std::move(plan);
  digest_ = plan_.early_buckets;
  for (const Bucket& bucket : plan_.buckets) digest_ = mix(digest_, digest_of(bucket.members));
  log_.record(describe_plan(plan_, replica));
  return true;
}

bool Planner::rebuild_if_due(Communicator& comm, const Replica& replica, bool only_once) {
  arrivals_.end_step();
  ++steps_;
  const bool is_due = std::has_single_bit(steps_) || steps_ % kLongestGap == 0;
  if (!is_due || (only_once && has_rebuilt())) return false;
  ++rebuilds_;
  // A bucket can go only when the last rank has it.
  ready_orders_.assign(replica.params().size(), 0);
  for (const std::vector<ReadyOrder>& theirs : comm.gather(arrivals_.take_ready_orders())) {
    std::ranges::transform(ready_orders_, theirs, ready_orders_.begin(),
                           [](ReadyOrder a, ReadyOrder b) { return std::max(a, b); });
  }
  return replan(replica);
}

}  // namespace instep
