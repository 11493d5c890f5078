#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "transport/waiter.h"
#include "transport/weights.h"

namespace instep {

inline constexpr int kEverybody = -1;

// A tensor whose elements fill one block of memory, in the same order on every rank.
struct TensorRef {
  at::Tensor tensor;
  int64_t tag = -1;  // names it if it turns out not to be finite; if negative, nobody looks
  // In a mean, the only rank that wants the result. The others' copies are left in any state.
  int owner = kEverybody;
};

// Moves tensors between ranks, in place. All ranks start the same exchanges in the same order; each
// exchange's tensors are on one device. From `start_*` until `finish` or `abandon` returns, the
// tensors are the transport's. Not thread safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whether nothing but instep uses the underlying channel. If not, an exchange started during
  // backward could pair with one of the user's collectives.
  virtual bool is_private(c10::Device device) const = 0;

  // The tensors share a floating or complex dtype, and some rank's weight is not 0. They travel as
  // `wire`, which on the CPU is their own dtype. Either none has an owner (an all-reduce), or they
  // are sorted by owner (a reduce-scatter).
  virtual void start_mean(std::vector<TensorRef> refs, const Weights& weights,
                          at::ScalarType wire) = 0;
  virtual void start_broadcast(std::vector<TensorRef> refs, int root) = 0;

  // Does what can be done without waiting for a peer. A failure shows in `finish`.
  virtual void poll() = 0;
  // Whether every started mean has read this rank's values, so that `take_non_finite` is final.
  virtual bool has_read_all() const = 0;
  virtual void read_all(Waiter& waiter) = 0;
  // Completes every exchange. On an accelerator that means ordering the current stream after it.
  virtual void finish(Waiter& waiter) = 0;
  // The same, but the host waits in the current stream's place. For exchanges that another rank may
  // yet fail to start, which would block that stream for good.
  virtual void drain(Waiter& waiter) { finish(waiter); }
  // Whether all that it has queued on accelerators ends within `limit`.
  virtual bool becomes_idle(Seconds /*limit*/) const { return true; }
  // Gives up for good. Returns whether the tensors are certain not to be written again.
  virtual bool abandon() = 0;

  // The tag of the first tensor that this rank contributed with a NaN or infinity in it since the
  // last call. From an accelerator it may come some steps late.
  virtual std::optional<int64_t> take_non_finite() = 0;
};

// Sends CPU tensors through `cpu` and all others through `accelerator`.
std::unique_ptr<Transport> route_by_device(std::unique_ptr<Transport> cpu,
                                           std::unique_ptr<Transport> accelerator);

// The numbers that make up a tensor of this dtype; a complex one counts as two.
std::optional<Number> number_of(at::ScalarType dtype);
at::ScalarType dtype_of(Number number);

}  // namespace instep
