// Every collective on host memory, in one shape.
//
// The data is cut into one part per rank, its owner. With a reduction, the owner combines all
// ranks' sources of its part; without one, its own source is the result. Each rank's target then
// receives the results, except where it has gaps. So an all-reduce has even parts and no gaps, a
// broadcast has one part, an all-gather has gaps in its source, and a reduce-scatter in its target.
#pragma once

#include <optional>

#include "kernels/kernels.h"
#include "transport/shm/futex_event.h"
#include "transport/shm/iovec.h"
#include "transport/weights.h"

namespace instep {

// Parts and chunks are cut at multiples of this, so that no cache line or number is split.
inline constexpr size_t kCutUnit = 64;

// The length of each owner's part. The parts lie end to end.
using RankBytes = std::vector<size_t>;

struct ReduceSpec {
  Number number = Number::kFloat32;
  Op op = Op::kSum;
  // A rank whose factor is 0 is left out, not multiplied: its data may be NaN. Only sums of
  // floating-point numbers are weighted.
  Weights weights;
  bool checks_finite = false;
};

// All ranks give the same `rank_bytes` and reduction; only their memory differs. Source and target
// may be the same memory.
struct CollectiveOp {
  IoVec source;
  IoVec target;
  RankBytes rank_bytes;  // together as long as source and target
  std::optional<ReduceSpec> reduction;
  bool is_reduce_scatter = false;  // a promise that no target has more than its own part
  std::optional<int> root;         // a promise that no other rank has a target

  // The memory and parts of one of `count` collectives that together do this one's work. Each has
  // a slice of every part, which is at most kCutUnit above an even share.
  CollectiveOp slice(size_t index, size_t count) const;

  static CollectiveOp all_reduce(IoVec data, ReduceSpec reduction);
  static CollectiveOp broadcast(IoVec data, int root, int rank, int size);
};

size_t divide_up(size_t value, size_t unit);

// `bytes` shared evenly among the first `owners` of `size` ranks.
RankBytes split_evenly(size_t bytes, size_t owners, size_t size);

size_t start_of(const RankBytes& rank_bytes, int owner);
// How much of each part lies within `bytes` from `start`.
RankBytes overlaps(const RankBytes& rank_bytes, size_t start, size_t bytes);

// An IoVec over all parts that is a gap, except in the part of `owner`. There it is `span`, or what
// `whole` is.
IoVec only_part_of(const Span& span, const RankBytes& rank_bytes, int owner);
IoVec only_part_of(const IoVec& whole, const RankBytes& rank_bytes, int owner);

// Runs collectives, which all ranks push in the same order, in small moves that never wait. Not
// thread safe, except for `event`.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // Queues a collective that is not empty. Its memory is the algorithm's while it is pending.
  virtual void push(CollectiveOp collective) = 0;
  // Makes one move if any is possible now.
  virtual bool advance() = 0;
  virtual bool can_advance() const = 0;
  // How many have yet to complete. They do so in order.
  virtual size_t pending() const = 0;
  // Lets go of all queued memory. The algorithm is then out of step with its peers for good.
  virtual void forget() = 0;
  // What the network said, once it has failed.
  virtual std::optional<std::string> failure() const = 0;

  // Notified whenever a move may have become possible.
  virtual FutexEvent& event() const = 0;
  // How long a wait for that event should yield the core before it sleeps.
  virtual Seconds yield_time() const = 0;
  // The tag of the first span that held a NaN or infinity on this rank since the last call.
  virtual std::optional<int64_t> take_non_finite() = 0;
};

}  // namespace instep
