#pragma once

#include <functional>
#include <limits>

#include "monitor/watchdog.h"

namespace instep {

// Keeps backward from running far ahead of the reduce-scatter that frees its gradients.
//
// This is the one wait in mid-backward on a private transport. A peer may be unable to end it: its
// graph may differ, and lead it to a collective or a wrapper that this rank has yet to reach. So
// the wait times out after 5 s, which costs memory and changes no result. Each timeout divides the
// next limit by 10, and each step without one raises it by 5%. Not thread safe.
class Backpressure {
 public:
  // How many bytes of gradients may arrive between two waits. Each wait costs the difference
  // between the ranks' speeds since the last.
  void set_allowance(size_t bytes) { allowance_ = bytes; }
  void begin_step();
  void add(size_t bytes) { bytes_ += bytes; }
  bool is_worth_a_wait() const { return bytes_ >= allowance_ && !has_timed_out_; }

  // Runs `drain` with a Waiter. With `may_time_out`, that Waiter ends a long wait by an exception,
  // which is caught here.
  void drain(Watchdog& watchdog, bool may_time_out, const std::function<void(Waiter&)>& drain);

 private:
  static constexpr Seconds kLongestTimeout = 5;

  size_t allowance_ = std::numeric_limits<size_t>::max();
  size_t bytes_ = 0;
  bool has_timed_out_ = false;
  Seconds timeout_ = kLongestTimeout;
};

}  // namespace instep
