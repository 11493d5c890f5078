#pragma once

#include "comm/communicator.h"

namespace instep {

// Averages dense gradients where they lie. One that the transport cannot take as it is (another
// layout or dtype, a lazy conjugate, a subclass) goes through a temporary. Not thread safe.
class GradientAverager {
 public:
  // Real gradients travel as `wire_dtype` if there is one. With a `step`, the transport looks for
  // values that are not finite, and names them by a NonFinite's tag.
  GradientAverager(Communicator& comm, Weights weights, std::optional<at::ScalarType> wire_dtype,
                   std::optional<uint64_t> step)
      : comm_(comm), weights_(std::move(weights)), wire_dtype_(wire_dtype), step_(step) {}

  const Weights& weights() const { return weights_; }
  Communicator& comm() const { return comm_; }
  uint64_t bytes() const { return bytes_; }

  // Adds a gradient of `param` to the next exchange. If it is undefined or sparse, it is first
  // replaced by a dense one. After `use_reduce_scatter`, a sharded parameter's gradient is reset,
  // and `finish` gives its GradShard this rank's range.
  void add(at::Tensor& gradient, const Param& param, size_t index);
  void use_reduce_scatter() { reduce_scatters_ = true; }
  bool reduce_scatters() const { return reduce_scatters_; }
  // Starts an exchange of what was added.
  void start();
  // Each completes all exchanges, as Transport's method of the same name does.
  void finish();
  void drain(Waiter& waiter);

 private:
  struct Staging {
    at::Tensor gradient;
    at::Tensor temporary;
  };
  struct Delivery {
    std::shared_ptr<GradShard> shard;
    at::Tensor flat;
  };

  void deliver();

  Communicator& comm_;
  const Weights weights_;
  const std::optional<at::ScalarType> wire_dtype_;
  const std::optional<uint64_t> step_;

  at::ScalarType wire_ = at::kFloat;  // of `refs_`
  std::vector<TensorRef> refs_;
  std::vector<Staging> stagings_;
  std::vector<Delivery> deliveries_;
  bool reduce_scatters_ = false;
  uint64_t bytes_ = 0;
};

// Fills `dense` from `gradient`, which may be undefined (zeros) or sparse.
void fill_from(const at::Tensor& dense, const at::Tensor& gradient);

}  // namespace instep
