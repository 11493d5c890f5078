#include "reducer/order_guard.h"

#include <algorithm>
#include <utility>

namespace instep {

Hold Interleaving::begin_step() {
  expected_ = count_();
  places_.clear();
  return std::max(experience_,
                  std::exchange(has_seen_in_call_, false) ? Hold::kInForward : Hold::kNone);
}

void Interleaving::issue(const std::function<size_t()>& issue) {
  if (!expected_) return (void)issue();
  const CollectiveCounts before = counts();
  const size_t buckets = issue();
  places_.insert(places_.end(), buckets, before.on_group - expected_->on_group);
  const CollectiveCounts after = counts();
  expected_->in_backward += after.in_backward - before.in_backward;
  expected_->on_group += after.on_group - before.on_group;
}

bool Interleaving::end_backward() {
  if (!expected_) return false;
  const CollectiveCounts actual = counts();
  last_place_ = actual.on_group - expected_->on_group;
  return last_place_ != 0 || actual.in_backward != expected_->in_backward;
}

std::vector<uint64_t> Interleaving::places() const {
  return {places_.begin(), std::ranges::lower_bound(places_, last_place_)};
}

void Interleaving::end_step(const Headers& endings) {
  if (!ranks_with(endings, Header::kInterleaved).empty()) {
    experience_ = Hold::kInBackward;
  } else if (experience_ == Hold::kFirstStep && expected_) {
    experience_ = Hold::kNone;
  }
}

}  // namespace instep
