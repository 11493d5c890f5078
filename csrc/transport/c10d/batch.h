#pragma once

#include "transport/c10d/group.h"
#include "transport/transport.h"

namespace instep {

// Tensors of `in_place_bytes` or more travel where they lie. Smaller ones are packed.
struct BatchShape {
  size_t in_place_bytes;
  size_t buffer_bytes;  // at least in_place_bytes
  bool pads = false;    // whether each packed tensor takes up its `padded` length
};

// What one collective carries.
struct Batch {
  std::vector<TensorRef> refs;
  at::ScalarType dtype = at::kByte;  // on the wire
  size_t bytes = 0;                  // on the wire
  std::optional<double> scale;       // a mean with this share, or else a broadcast from `root`
  int root = kEverybody;             // of a mean: the owner of its tensors
  bool has_padding = false;

  c10::Device device() const { return refs.front().tensor.device(); }
  bool is_in_place() const;
  bool is_read_by(int rank) const { return scale || root == rank; }
  bool is_written_by(int rank) const {
    return root == kEverybody || (scale ? root == rank : root != rank);
  }
  // Starts the collective on `flat`, which holds the batch's tensors.
  std::unique_ptr<Work> issue(Group& group, const at::Tensor& flat) const;
};

// These depend on sizes alone, so that all ranks cut an exchange into the same batches. Scaling
// comes before the sum, so that 16-bit numbers do not overflow. NCCL has no complex numbers, so
// they travel as pairs, and a broadcast as bytes.
std::vector<Batch> batches_of_mean(std::vector<TensorRef> refs, double share, at::ScalarType wire,
                                   BatchShape shape);
std::vector<Batch> batches_of_broadcast(std::vector<TensorRef> refs, int root, BatchShape shape);

}  // namespace instep
