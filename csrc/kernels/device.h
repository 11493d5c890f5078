// Packing on a CUDA device. CMake picks pack.cu or no_cuda.cpp to define this.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace instep {

// "built", or why not.
const char* cuda_kernels_status();

// A tensor's memory. It holds at most kLongestExtent numbers.
struct Extent {
  std::byte* data;
  size_t count;
  size_t offset = 0;  // its place in the flat buffer, in numbers
};
inline constexpr size_t kLongestExtent = size_t{1} << 30;

// Copies the extents into `flat`, or back. An extent may lie at its own place in `flat`, and with
// no `flat` each is packed onto itself. Only floating-point numbers are scaled, cast or checked;
// kUInt8 on both sides copies bytes.
struct PackJob {
  bool packs = true;
  Number own = Number::kFloat32;
  Number wire = Number::kFloat32;
  std::span<const Extent> extents;
  std::byte* flat = nullptr;
  double scale = 1;  // 0 gives zeros, whatever the values
  // Unless null, flag i is set if extent i holds a NaN or infinity. In the device's memory.
  bool* non_finite = nullptr;
};

// Whether the build has kernels for that device. Makes it this thread's device for `launch`.
bool has_kernels_for(int device);

// Queues the job on a stream, in one launch for each 1,280 extents. Returns false, having queued
// nothing, if there is no kernel for these numbers.
bool launch(const PackJob& job, void* stream);

// A device that is added to torch from outside may export these as `instep_privateuse1_kernels`.
struct DeviceKernels {
  decltype(&has_kernels_for) exist_for = has_kernels_for;
  decltype(&launch) queue = launch;
};

}  // namespace instep
