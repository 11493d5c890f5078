#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "base/errors.h"
#include "kernels/kernels.h"
#include "transport/waiter.h"
#include "transport/weights.h"

namespace instep {

// A tensor whose elements fill one block of memory, in the same order on every rank.
struct TensorRef {
  at::Tensor tensor;
  int64_t tag = -1;  // names it if it turns out not to be finite; if negative, nobody looks
};
using TensorRefs = std::vector<TensorRef>;

// Elements of a tensor, counted in the order they lie in memory, and the rank that owns them.
struct ShardRange {
  int owner;
  int64_t start;
  int64_t length;
};

// Its ranges cover it. They are in rank order, with at most one for a rank.
struct Sharded : TensorRef {
  Sharded(TensorRef whole, std::vector<ShardRange> its_ranges)
      : TensorRef(std::move(whole)), ranges(std::move(its_ranges)) {}
  static Sharded owned_by(int owner, const at::Tensor& tensor) {
    return {{tensor}, {{owner, 0, tensor.numel()}}};
  }

  std::vector<ShardRange> ranges;
  // If defined, a private transport's reduce-scatter writes this rank's range here instead.
  at::Tensor result;
};
using Shards = std::vector<Sharded>;
struct Piece;

// Collectives in place. All ranks start the same ones in the same order, and they complete in that
// order. A collective has at least one tensor. All are on one device, and are the transport's until
// it is done or `abandon` returns. Not thread safe.
class Transport {
 public:
  // One collective. It must not outlive its transport.
  class Handle {
   public:
    Handle(Transport& transport, uint64_t number) : transport_(&transport), number_(number) {}

    // On an accelerator, true only once it has been waited for.
    bool is_done() const { return transport_->completed() >= number_; }
    // On an accelerator, this orders the current stream after it, and the host does not wait.
    void wait(Waiter& waiter) const { transport_->complete(number_, waiter, /*on_host=*/false); }
    // The host waits in the current stream's place. For a collective that another rank may yet fail
    // to start, which would block that stream for good.
    void synchronize(Waiter& waiter) const { transport_->complete(number_, waiter, true); }

   private:
    Transport* transport_;
    uint64_t number_;
  };

  virtual ~Transport() = default;

  // The weighted mean. The tensors share a floating or complex dtype, and some rank's weight is not
  // 0. They travel as `wire`, which on the CPU is their own dtype.
  virtual Handle all_reduce(TensorRefs refs, const Weights& weights, at::ScalarType wire) = 0;
  // Only on an accelerator: the same, with the result in `flat`. The pieces fill it, and may lie at
  // their own places in it. They are read at once, on the current stream, and not written.
  virtual Handle all_reduce_into(const at::Tensor& /*flat*/, const std::vector<Piece>&,
                                 const Weights&) {
    throw Error("this transport reduces only in place.");
  }
  // As `all_reduce`, but only its owner gets each shard's mean. Other copies are left in any state.
  virtual Handle reduce_scatter(Shards shards, const Weights& weights, at::ScalarType wire) = 0;
  // Gives every rank the owner's bytes of each shard.
  virtual Handle all_gather(Shards shards) = 0;
  virtual Handle broadcast(TensorRefs refs, int root) = 0;

  // Whether nothing but instep uses the underlying channel. If not, a collective started during
  // backward could pair with one of the user's.
  virtual bool is_private() const = 0;
  // Does what can be done without waiting for a peer. A failure shows in the next wait.
  virtual void poll() = 0;
  // Whether every collective has read this rank's values, so that `take_non_finite` is final.
  virtual bool has_read_all() const = 0;
  virtual void read_all(Waiter& waiter) = 0;
  // The tag of the first tensor that this rank contributed with a NaN or infinity in it since the
  // last call. From an accelerator it may come some steps late.
  virtual std::optional<int64_t> take_non_finite() = 0;
  // Whether all that it has queued on accelerators ends within `limit`.
  virtual bool becomes_idle(Seconds /*limit*/) { return true; }
  // Gives up for good. Returns whether the tensors are certain not to be written again.
  virtual bool abandon() = 0;

 protected:
  // The highest number of a Handle that is done.
  virtual uint64_t completed() const = 0;
  virtual void complete(uint64_t number, Waiter& waiter, bool on_host) = 0;
};

// One transport for each kind of device. Its methods call both.
struct Transports {
  std::unique_ptr<Transport> cpu;
  std::unique_ptr<Transport> accelerator;

  Transport& of(c10::Device device) const { return device.is_cpu() ? *cpu : *accelerator; }
  void poll() const;
  bool has_read_all() const { return accelerator->has_read_all() && cpu->has_read_all(); }
  void read_all(Waiter& waiter) const;
  std::optional<int64_t> take_non_finite() const;
  bool abandon() const;
};

// The numbers that make up a tensor of this dtype; a complex one counts as two.
std::optional<Number> number_of(at::ScalarType dtype);
at::ScalarType dtype_of(Number number);

}  // namespace instep
