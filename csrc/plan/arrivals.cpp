#include "plan/arrivals.h"

#include <algorithm>

namespace instep {

void Arrivals::begin_step(const Plan& plan) {
  if (histories_.size() != plan.bucket_of.size()) histories_.assign(plan.bucket_of.size(), {});
  for (ParamHistory& history : histories_) history.count = 0;
  missing_.clear();
  for (const Bucket& bucket : plan.buckets) missing_.push_back(bucket.members.size());
  next_ready_order_ = 0;
}

void Arrivals::arrived(const Plan& plan, size_t param) {
  ParamHistory& history = histories_[param];
  history.ready_order = next_ready_order_++;
  if (++history.count == history.expected) --missing_[plan.bucket_of[param]];
}

bool Arrivals::expects_repeats() const {
  return std::ranges::any_of(histories_, [](const ParamHistory& h) { return h.expected > 1; });
}

void Arrivals::end_step() {
  ++steps_;
  for (ParamHistory& history : histories_) {
    if (history.count == 0) {
      ++history.misses;
    } else {
      history.expected = history.count;
    }
  }
}

std::vector<ReadyOrder> Arrivals::take_ready_orders() {
  std::vector<ReadyOrder> ready_orders;
  ready_orders.reserve(histories_.size());
  for (ParamHistory& history : histories_) {
    ready_orders.push_back(history.misses * 4 > steps_ ? kLate : history.ready_order);
    history.misses = 0;
  }
  steps_ = 0;
  return ready_orders;
}

}  // namespace instep
