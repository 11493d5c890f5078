#include "reducer/order_guard.h"

#include <algorithm>
#include <utility>

namespace instep {

Hold CollectiveOrderGuard::begin_step() {
  expected_ = count_();
  positions_.clear();
  return std::max(learnt_hold_,
                  std::exchange(has_seen_in_call_, false) ? Hold::kInForward : Hold::kNone);
}

void CollectiveOrderGuard::issue(const std::function<size_t()>& issue) {
  if (!expected_) return (void)issue();
  const CollectiveCounts before = counts();
  const size_t buckets = issue();
  positions_.insert(positions_.end(), buckets, before.on_group - expected_->on_group);
  const CollectiveCounts after = counts();
  expected_->in_backward += after.in_backward - before.in_backward;
  expected_->on_group += after.on_group - before.on_group;
}

bool CollectiveOrderGuard::end_backward() {
  if (!expected_) return false;
  const CollectiveCounts actual = counts();
  last_position_ = actual.on_group - expected_->on_group;
  return last_position_ != 0 || actual.in_backward != expected_->in_backward;
}

std::vector<uint64_t> CollectiveOrderGuard::positions() const {
  return {positions_.begin(), std::ranges::lower_bound(positions_, last_position_)};
}

void CollectiveOrderGuard::end_step(const Headers& end_headers) {
  if (!ranks_with(end_headers, Header::kInterleaved).empty()) {
    learnt_hold_ = Hold::kInBackward;
  } else if (learnt_hold_ == Hold::kFirstStep && expected_) {
    learnt_hold_ = Hold::kNone;
  }
}

}  // namespace instep
