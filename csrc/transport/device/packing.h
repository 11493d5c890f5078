// Gathers tensors into one buffer for the backend, and scatters them again.
#pragma once

#include <span>

#include "transport/transport.h"

namespace instep {

// The block of memory that `tensor` fills, as a 1-D tensor of `dtype`. It shares neither autograd
// state nor a Python object with the original, so any thread may drop it.
at::Tensor flat_view(const at::Tensor& tensor, at::ScalarType dtype);

// The dtype in which a tensor's memory is read, if it travels as `wire`.
at::ScalarType dtype_behind(at::ScalarType wire, const at::Tensor& tensor);

// Some of a tensor's memory, and its place in a buffer. Both are counted in numbers of the
// `dtype_behind` the buffer's.
struct Piece {
  TensorRef ref;
  int64_t start;
  int64_t count;
  int64_t offset = 0;

  at::Tensor view(at::ScalarType wire) const;
};
using Pieces = std::vector<Piece>;

// Floating or complex tensors, whole and with no padding between them. Empty ones are left out.
Pieces end_to_end(const TensorRefs& refs);

// As DeviceOps' methods of these names, on ATen's operations and so for any device. They do not
// look for values that are not finite.
void pack_with_aten(const Pieces& pieces, std::optional<double> scale, const at::Tensor& flat);
void unpack_with_aten(const at::Tensor& flat, const Pieces& pieces);
void scale_with_aten(const Pieces& pieces, double scale);

}  // namespace instep
