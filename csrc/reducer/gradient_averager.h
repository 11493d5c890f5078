#pragma once

#include <deque>

#include "comm/communicator.h"
#include "model/replica.h"

namespace instep {

// Averages dense gradients where they lie. One that the transport cannot take as it is (another
// layout or dtype, a lazy conjugate, a subclass) goes through a temporary. Not thread safe.
class GradientAverager {
 public:
  // Real gradients travel as `wire_dtype` if there is one.
  GradientAverager(Communicator& comm, Weights weights, std::optional<at::ScalarType> wire_dtype)
      : comm_(comm), weights_(std::move(weights)), wire_dtype_(wire_dtype) {}

  const Weights& weights() const { return weights_; }
  uint64_t bytes() const { return bytes_; }
  // Has the transport look for values that are not finite, and name them by a NonFinite's tag.
  void tag_with(uint64_t step) { step_ = step; }

  // Adds a gradient of `param` to the next all-reduce. If it is undefined or sparse, it is first
  // replaced by a dense one.
  void add(at::Tensor& gradient, const Param& param, size_t index);
  // The same for the next reduce-scatter. The gradient is reset, and `shard` will get this rank's
  // range.
  void add_sharded(at::Tensor& gradient, const Param& param, size_t index,
                   const std::shared_ptr<GradShard>& shard);
  // Starts a collective on what was added.
  void start();
  // Starts an all-reduce of these parameters' gradients, on an accelerator, as one tensor. The
  // means go to `flat` if it is defined, and otherwise to the gradients.
  void start_flat(const std::vector<Param>& params, std::span<const size_t> members,
                  at::Tensor flat);
  // Moves what can move, and frees the temporaries of the collectives that are done.
  void poll();
  // Completes all collectives, as Transport::Handle's `synchronize` or `wait` does.
  void finish(Waiter& waiter, bool on_host);

 private:
  using Actions = std::vector<std::function<void()>>;
  struct Started {
    Transport::Handle handle;
    Actions when_done;
  };

  TensorRef prepare(at::Tensor& gradient, const Param& param, size_t index, bool is_sharded);
  void retire();

  Communicator& comm_;
  const Weights weights_;
  const std::optional<at::ScalarType> wire_dtype_;
  std::optional<uint64_t> step_;
  uint64_t bytes_ = 0;
  std::deque<Started> started_;

  // The next collective. `latest_` is the last tensor that was added to it.
  at::Tensor latest_;
  at::ScalarType wire_ = at::kFloat;
  TensorRefs refs_;
  Shards shards_;
  Actions when_done_;
};

// Fills `dense` from `gradient`, which may be undefined (zeros) or sparse.
void fill_from(const at::Tensor& dense, const at::Tensor& gradient);

}  // namespace instep
