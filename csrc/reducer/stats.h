#pragma once

#include <vector>

#include "base/clock.h"
#include "base/logger.h"
#include "comm/header.h"

namespace instep {

// One step on one rank. Moments are on the host's monotonic clock. On an accelerator they are the
// host's view: when work was queued, not when it ran.
struct StepRecord {
  Seconds previous_end = 0;  // of the step before, or else `start`
  Seconds start = 0;         // of its first forward
  Seconds backward_start = 0;
  Seconds backward_end = 0;  // autograd is done on this rank
  Seconds agreed = 0;        // and on all others; nearly the same instant everywhere
  Seconds end = 0;
  // Once `finish` has been called, these four add up to the time since `previous_end`.
  Seconds compute = 0;        // in the wrapper's forwards, and in the synchronising backward
  Seconds communication = 0;  // moving data instead of computing
  Seconds waiting = 0;        // for other ranks to arrive
  Seconds other = 0;          // loading data, the loss, the optimizer, backwards under no_sync()
  // Until then, `communication` holds only its part during backward, and `waiting` its part after.
  Seconds buffer_time = 0;  // broadcasting buffers
  Seconds waiting_before_backward = 0;
  Seconds waiting_in_backward = 0;
  uint64_t bytes = 0;  // of dense gradients averaged
  Hold hold = Hold::kNone;
  std::vector<double> bucket_starts;
  std::vector<size_t> unused;  // trainable parameters that got no gradient on this rank

  // `last_end` is 0 in the first step.
  void finish(Seconds last_end);
};

struct Stats {
  uint64_t steps = 0;
  Seconds compute = 0;
  Seconds communication = 0;
  Seconds waiting = 0;
  Seconds other = 0;
  Seconds last_end = 0;
  uint64_t bytes = 0;
  uint64_t buckets_started_early = 0;  // before backward ended
  std::vector<size_t> unused;          // in the last step
  Hold hold = Hold::kNone;             // in the last step

  void add(const StepRecord& record);
};

// Finished by all wrappers, past and present. It takes no lock.
uint64_t steps_of_process();

Event describe_step(uint64_t number, const StepRecord& record);

// As `stats()` and events call it. Empty for kNone.
std::string name_of(Hold hold);
// `backend` is the name of the one that carries the gradients.
Event describe_hold(Hold hold, const std::string& backend);

}  // namespace instep
