// Every collective on host memory, in one shape.
//
// The data is cut into one lane per rank, its owner. With a reduction, the owner combines all
// ranks' sources of its lane; without one, its own source is the result. Each rank's target then
// receives the results, except where it has holes. So an all-reduce has even lanes and no holes, a
// broadcast has one lane, an all-gather has holes in its source, and a reduce-scatter in its
// target.
#pragma once

#include <optional>

#include "kernels/kernels.h"
#include "transport/shm/futex_event.h"
#include "transport/shm/iovec.h"
#include "transport/weights.h"

namespace instep {

// No cache line, and so no number, is split between two lanes or two moves.
inline constexpr size_t kCutUnit = 64;

struct Reduction {
  Number number = Number::kFloat32;
  Op op = Op::kSum;
  // A rank whose factor is 0 is left out, not multiplied: its data may be NaN. Only sums of
  // floating-point numbers are weighted.
  Shares shares;
  bool looks_for_suspects = false;
};

// All ranks give the same lanes and reduction; only their runs differ. Source and target may be the
// same memory.
struct Exchange {
  Run source;
  Run target;
  std::vector<size_t> lanes;  // bytes, by owner; together as long as each run
  std::optional<Reduction> reduction;
  bool is_for_owners_only = false;  // a promise that no target has more than its own lane

  static Exchange all_reduce(Run data, Reduction reduction);
  static Exchange broadcast(Run data, int root, int rank, int size);
};

size_t divide_up(size_t value, size_t unit);

// `bytes` shared evenly among the first `owners` of `size` ranks.
std::vector<size_t> even_lanes(size_t bytes, size_t owners, size_t size);

// A run over all `lanes` that is a hole, except in the lane of `owner`. There it is `span`, or what
// `whole` is.
Run only_lane(const Span& span, const std::vector<size_t>& lanes, int owner);
Run only_lane(const Run& whole, const std::vector<size_t>& lanes, int owner);

// Carries out exchanges, which all ranks push in the same order, in small moves that never wait.
// Not thread safe, except for `bell`.
class Engine {
 public:
  virtual ~Engine() = default;

  // Queues an exchange. Its memory is the engine's until `is_idle` or `forget`.
  virtual void push(Exchange exchange) = 0;
  // Makes one move if any is possible now.
  virtual bool advance() = 0;
  virtual bool can_advance() const = 0;
  virtual bool is_idle() const = 0;
  // Lets go of all queued memory. The engine is then out of step with its peers for good.
  virtual void forget() = 0;
  // What the network said, once it has failed.
  virtual std::optional<std::string> failure() const = 0;

  // Rings whenever a move may have become possible.
  virtual Bell& bell() const = 0;
  // How long a wait for that should stay awake.
  virtual Seconds vigilance() const = 0;
  // The tag of the first span that held a NaN or infinity on this rank since the last call.
  virtual std::optional<int64_t> take_suspect() = 0;
};

}  // namespace instep
