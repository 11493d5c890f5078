// The Transports on a c10d process group.
#pragma once

#include <deque>

#include "transport/c10d/group.h"
#include "transport/device/device_ops.h"
#include "transport/transport.h"

namespace instep {

// Tensors of `in_place_bytes` or more travel where they lie. Smaller ones are packed.
struct BatchShape {
  size_t in_place_bytes;
  size_t buffer_bytes;  // at least in_place_bytes
  bool pads = false;    // whether each packed tensor takes up its `padded` length
};

// What one call of c10d carries.
struct Batch {
  static constexpr int kEverybody = -1;

  TensorRefs refs;
  at::ScalarType dtype = at::kByte;  // on the wire
  size_t bytes = 0;                  // on the wire
  std::optional<double> scale;       // a mean with this share, or else a broadcast from `root`
  int root = kEverybody;             // of a mean: the owner of its tensors
  bool has_padding = false;
  std::shared_ptr<const Weights> weights;  // of a mean that the group computes itself

  c10::Device device() const { return refs.front().tensor.device(); }
  bool is_in_place() const;
  bool is_read_by(int rank) const { return scale || root == rank; }
  bool is_written_by(int rank) const {
    return root == kEverybody || (scale ? root == rank : root != rank);
  }
  // Starts the collective on `flat`, which holds the batch's tensors.
  std::unique_ptr<Work> issue(Group& group, const at::Tensor& flat) const;
};

// Cuts each collective into batches, by sizes alone so that all ranks cut alike. Scaling comes
// before the sum, so that 16-bit numbers do not overflow. NCCL has no complex numbers, so they
// travel as pairs, and a broadcast as bytes. A Handle's number is that of its last batch.
class BatchTransport : public Transport {
 public:
  BatchTransport(std::shared_ptr<Group> group, BatchShape shape)
      : group_(std::move(group)), shape_(shape) {}

  Handle all_reduce(TensorRefs refs, const Weights& weights, at::ScalarType wire) final;
  Handle reduce_scatter(Shards shards, const Weights& weights, at::ScalarType wire) final;
  Handle all_gather(Shards shards) final;
  Handle broadcast(TensorRefs refs, int root) final { return cut(std::move(refs), {.root = root}); }
  bool is_private() const final { return group_->is_private(); }
  bool has_read_all() const final { return queued_.empty(); }

 protected:
  uint64_t completed() const final { return completed_; }

  const std::shared_ptr<Group> group_;
  std::deque<Batch> queued_;  // not yet issued
  uint64_t completed_ = 0;

 private:
  Batch blank_mean(const Weights& weights, at::ScalarType wire) const;
  Handle cut(TensorRefs refs, const Batch& blank);

  const BatchShape shape_;
  uint64_t batches_ = 0;
};

// For CPU tensors. There are at most `buffers` packing buffers, made on first use; a batch that
// finds none free waits for one.
std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group,
                                               BatchShape shape = {2 << 20, 4 << 20},
                                               size_t buffers = 4);

// For tensors on accelerators.
std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<DeviceOps> device_ops,
                                                 BatchShape shape = {8 << 20, 32 << 20});

}  // namespace instep
