#pragma once

#include <utility>

#include "base/digest.h"
#include "base/serialize.h"
#include "comm/header.h"
#include "plan/plan.h"

namespace instep {

// Lets a warning through, and then only after gaps that double.
struct RateLimit {
  bool is_open(uint64_t step) const { return step >= next; }
  void close(uint64_t step) { next = step + std::exchange(gap, gap * 2); }

  uint64_t next = 0;
  uint64_t gap = 100;
};

// Besides the model and its settings, all that decides the buckets or the number of rounds. It
// changes only by what all ranks have seen. Its digest is in the header that opens an exchange, and
// ranks that differ, as one that is new to the group does, take the state of the furthest.
struct SharedState {
  uint64_t steps = 0;
  uint64_t rebuilds = 0;                 // of the plan
  std::vector<ReadyOrder> ready_orders;  // by parameter, from the last rebuild
  Hold hold = Hold::kFirstStep;          // see CollectiveOrderGuard
  RateLimit drift_warnings;
  uint64_t apart_since = 0;      // the step at which replicas were found far apart
  uint64_t next_comparison = 0;  // the step at which to see if they still are, or else 0
  RateLimit non_finite_warnings;

  uint64_t digest() const { return digest_of(encode(*this)); }
  void fields(auto& io) {
    io(steps, rebuilds, ready_orders, hold, drift_warnings, apart_since, next_comparison,
       non_finite_warnings);
  }
};

}  // namespace instep
