// Stands in for CUDA's runtime, so that the .cu files compile for the host. A launch is a loop over
// blocks and threads, which is faithful for kernels that have no barrier and no shared memory.
#pragma once

#include <cstddef>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t : unsigned char {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorNoKernelImageForDevice,
};
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {};
inline thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

// Whoever links the kernels defines these.
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDriverGetVersion(int* version);
namespace cuda_on_cpu {
bool has_kernel_image();
cudaError_t enqueue(cudaStream_t stream, std::function<void()> grid);
}  // namespace cuda_on_cpu

inline cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {"no error",
                                    "invalid argument",
                                    "invalid configuration argument",
                                    "invalid device ordinal",
                                    "invalid resource handle",
                                    "no kernel image is available"};
  return kTexts[error];
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cuda_on_cpu::has_kernel_image() ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

// The limits are those of compute capability 7.0 and later.
template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), unsigned blocks, unsigned threads,
                             void** arguments, size_t, cudaStream_t stream) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (sizeof(Argument) > (driver >= 12010 ? 32764 : 4096)) return cudaErrorInvalidValue;
  if (blocks == 0 || blocks > 0x7fffffff || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  return cuda_on_cpu::enqueue(stream, [=, argument = *static_cast<Argument*>(arguments[0])] {
    // Backwards, since nothing may rely on their order.
    for (unsigned block = blocks; block-- > 0;) {
      blockIdx.x = block;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(argument);
    }
  });
}
