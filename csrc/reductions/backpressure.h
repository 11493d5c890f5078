#pragma once

#include <functional>
#include <limits>

#include "monitor/watchdog.h"

namespace instep {

// Keeps a backward that frees gradients from running far ahead of their exchange.
//
// This is the one wait in mid-backward on a private channel. Another rank may be unable to end it:
// its graph may differ, and lead it to a collective or a wrapper that this rank has yet to reach.
// So the wait is given up after a while, which costs memory and changes no result, and the sooner
// the more often that has happened. Not thread safe.
class Backlog {
 public:
  // How many bytes of gradients may arrive between two waits. Each wait costs the difference
  // between the ranks' speeds since the last.
  void set_allowance(size_t bytes) { allowance_ = bytes; }
  void begin_step();
  void add(size_t bytes) { bytes_ += bytes; }
  bool is_worth_a_wait() const { return bytes_ >= allowance_ && !has_given_up_; }

  // Runs `drain` with a Waiter. With `may_give_up`, that may leave it by an exception, which ends
  // here.
  void drain(Vigil& vigil, bool may_give_up, const std::function<void(Waiter&)>& drain);

 private:
  static constexpr Seconds kMostPatience = 5;

  size_t allowance_ = std::numeric_limits<size_t>::max();
  size_t bytes_ = 0;
  bool has_given_up_ = false;
  Seconds patience_ = kMostPatience;
};

}  // namespace instep
