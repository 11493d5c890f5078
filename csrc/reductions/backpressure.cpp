#include "reductions/backpressure.h"

#include <algorithm>
#include <utility>

namespace instep {
namespace {

struct TimedOut : std::exception {};

class TimedWaiter final : public Waiter {
 public:
  TimedWaiter(Watchdog& watchdog, Seconds timeout) : watchdog_(watchdog), timeout_(timeout) {}

  void still_waiting(Seconds since) override {
    watchdog_.check_presence(since);
    if (now() - since >= timeout_) throw TimedOut();
  }
  void failed(const std::string& what) override { watchdog_.failed(what); }

 private:
  Watchdog& watchdog_;
  const Seconds timeout_;
};

}  // namespace

void Backpressure::begin_step() {
  const double change = std::exchange(has_timed_out_, false) ? 0.1 : 1.05;
  timeout_ = std::clamp(timeout_ * change, kTick, kLongestTimeout);
  bytes_ = 0;
}

void Backpressure::drain(Watchdog& watchdog, bool may_time_out,
                         const std::function<void(Waiter&)>& drain) {
  bytes_ = 0;
  if (!may_time_out) return drain(watchdog);
  TimedWaiter waiter(watchdog, timeout_);
  try {
    drain(waiter);
  } catch (const TimedOut&) {
    has_timed_out_ = true;
  }
}

}  // namespace instep
