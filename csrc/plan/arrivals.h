#pragma once

#include <cstdint>
#include <vector>

#include "plan/plan.h"

namespace instep {

// Follows one rank's gradients as they arrive, to tell when a bucket is full and what a better
// plan would be. It affects only when a bucket starts, never what is averaged, so ranks need not
// agree on it. Not thread safe.
class Arrivals {
 public:
  void begin_step(const Plan& plan);
  void arrived(const Plan& plan, size_t param);
  bool is_full(size_t bucket) const { return missing_[bucket] == 0; }
  // Whether some bucket is full only once a gradient has arrived several times.
  bool expects_repeats() const;
  // Call only for a step that ran to its end.
  void end_step();

  // Each parameter's ready order in the latest step that used it, or kLate if over a quarter of the
  // steps since the last call did without it.
  std::vector<ReadyOrder> take_ready_orders();

 private:
  struct ParamHistory {
    uint32_t count = 0;     // gradients in this step
    uint32_t expected = 1;  // gradients in the last step that had any (reentrant checkpoints)
    uint32_t misses = 0;
    ReadyOrder ready_order = kLate;
  };

  std::vector<ParamHistory> histories_;
  std::vector<size_t> missing_;  // by bucket
  ReadyOrder next_ready_order_ = 0;
  uint32_t steps_ = 0;
};

}  // namespace instep
