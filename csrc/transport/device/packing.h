// Gathers small tensors into one buffer for the c10d transport, and scatters them again.
#pragma once

#include <span>

#include "transport/transport.h"

namespace instep {

// The block of memory that `tensor` fills, as a 1-D tensor of `dtype`. It shares neither autograd
// state nor a Python object with the original, so any thread may drop it.
at::Tensor flat_view(const at::Tensor& tensor, at::ScalarType dtype);

// The dtype in which a tensor's memory is read for packing into `flat`.
at::ScalarType dtype_behind(const at::Tensor& flat, const at::Tensor& ref);

// In both functions `flat` is 1-D and as large as the tensors together. It may be a flat view of
// the only tensor, which is then worked on in place.
struct Packer {
  // Fills `flat` with the tensors' values times `scale`; with zeros, whatever the values, if that
  // is 0; with their raw bytes if there is none. Returns the tag of the first that is not finite.
  std::optional<int64_t> (*pack)(std::span<const TensorRef> refs, std::optional<double> scale,
                                 const at::Tensor& flat);
  void (*unpack)(const at::Tensor& flat, std::span<const TensorRef> refs);
};

// On instep's vector kernels, for the CPU.
extern const Packer kHostPacker;
// On ATen's operations, for any device. Like the CUDA kernels, it gives each tensor its `padded`
// length, and casts if `flat` has another floating dtype. It does not look for non-finite values,
// since the answer would make the host wait for the device.
extern const Packer kAtenPacker;

}  // namespace instep
