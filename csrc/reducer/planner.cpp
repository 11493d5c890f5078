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
  std::vector<Turn> turns =
      turns_.size() == params.size() ? turns_ : std::vector<Turn>(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].expects_sparse || params[i].is_delayed) turns[i] = kLate;
  }
  Plan plan = make_plan(replica.planned_items(), turns, limits_);
  if (plan == plan_) return false;
  plan_ = std::move(plan);
  digest_ = plan_.timely;
  for (const Bucket& bucket : plan_.buckets) digest_ = mix(digest_, digest_of(bucket.members));
  log_.record(describe_plan(plan_, replica));
  return true;
}

bool Planner::learn(Channel& channel, const Replica& replica, bool only_once) {
  arrivals_.end_step();
  ++steps_;
  const bool is_due = std::has_single_bit(steps_) || steps_ % kLongestGap == 0;
  if (!is_due || (only_once && has_learnt())) return false;
  ++lessons_;
  // A bucket can go only when the last rank has it.
  turns_.assign(replica.params().size(), 0);
  for (const std::vector<Turn>& theirs : channel.gather(arrivals_.take_turns())) {
    std::ranges::transform(turns_, theirs, turns_.begin(),
                           [](Turn a, Turn b) { return std::max(a, b); });
  }
  return replan(replica);
}

}  // namespace instep
