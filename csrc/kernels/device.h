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
};
inline constexpr size_t kLongestExtent = size_t{1} << 30;
inline constexpr uint64_t kNoSuspect = ~uint64_t{0};

// Copies the extents, end to end, into `flat`, or back. `flat` may be the only extent itself. Only
// floating-point numbers are scaled, cast or checked; kUInt8 on both sides copies bytes.
struct PackJob {
  bool packs = true;
  Number own = Number::kFloat32;
  Number wire = Number::kFloat32;
  std::span<const Extent> extents;
  std::byte* flat = nullptr;
  double scale = 1;  // 0 gives zeros, whatever the values
  // Unless null, lowered to `first_key` + i if extent i holds a NaN or infinity.
  uint64_t* suspect = nullptr;
  uint64_t first_key = 0;
};

// Queues the job on a stream of that device, in one launch for each 1,280 extents. Returns false,
// having queued nothing, if there is no kernel for these numbers or this device.
bool launch(const PackJob& job, int device, void* stream);

// Host memory that kernels can write, set to kNoSuspect and never freed; null if there is none.
uint64_t* new_suspect_cell();

}  // namespace instep
