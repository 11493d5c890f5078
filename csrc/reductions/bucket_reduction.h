// How a bucket of gradients is reduced: all-reduce, reduce-scatter, or a communication hook.
#pragma once

#include <span>

#include "plan/plan.h"
#include "reductions/gradient_averager.h"

namespace instep {

// What is true of one parameter's gradient at the end of backward. Ranks combine theirs with "or".
enum GradientState : uint8_t {
  kDirty = 1,     // it holds local contributions that have not been averaged
  kDense = 2,     // a rank that counts has a dense one
  kSparse = 4,    // a rank that counts has a sparse one
  kLateGrad = 8,  // more arrived after its bucket had left
};
using States = std::vector<uint8_t>;  // by parameter

inline bool has_any(uint8_t state) {
  return (state & (kDense | kSparse)) != 0;
}

// Not thread safe.
class BucketReduction {
 public:
  virtual ~BucketReduction() = default;

  // Whether every bucket goes whole, once in every step, used or not, by means of its own that may
  // block. Otherwise a bucket may go in part or not at all, through the communicator's transport.
  virtual bool takes_whole_buckets() const = 0;

  // Whether gradients are freed as they are reduced, so that backward needs Backpressure.
  virtual bool frees_gradients() const { return false; }

  // Whether it sends a parameter's snapshot, if there is one, in the place of `.grad`.
  virtual bool sends_snapshots() const { return !frees_gradients(); }

  virtual void replan(const Plan& plan) = 0;
  // Lets go of its flat buffers until they are next needed.
  virtual void release_buffers() {}
  // Around every step, however it ends. `states` is empty if the ranks never compared theirs.
  virtual void open(Replica&) {}
  virtual void close(Replica&, const States& /*states*/) {}
  // A dense gradient has arrived, and its bucket has not started.
  virtual void receive(Replica& replica, const Plan& plan, size_t param) = 0;
  virtual void start(Replica& replica, const Plan& plan, size_t bucket,
                     std::span<const size_t> members, GradientAverager& averager) = 0;
  // Leaves the results of all started buckets in the gradients, once `averager` has finished.
  virtual void finish(Replica& replica, const Plan& plan, const States& states, Waiter& waiter) = 0;
};

// The weighted mean. With `as_views`, gradients become views of one buffer per bucket.
std::unique_ptr<BucketReduction> make_all_reduce(bool as_views);

// The same, but a parameter that has a GradShard keeps only this rank's shard (ZeRO-2).
std::unique_ptr<BucketReduction> make_reduce_scatter();

// What a communication hook is given: the parts of torch's GradBucket.
struct HookBucket {
  size_t index = 0;
  size_t count = 0;
  at::Tensor buffer;  // flat, or the sparse gradient of its only parameter
  std::vector<at::Tensor> params;
};

class CommHook {
 public:
  virtual ~CommHook() = default;
  virtual void start(const HookBucket& bucket) = 0;
  // The result for the oldest bucket not yet taken, or nothing if it is not there within `limit`.
  virtual std::optional<at::Tensor> take(Seconds limit) = 0;
};

std::unique_ptr<BucketReduction> make_hook_reduction(std::shared_ptr<CommHook> hook, bool as_views);

}  // namespace instep
