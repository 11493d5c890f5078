#include <cuda_runtime.h>

#include <string>

#include "base/errors.h"
#include "kernels/tiles.h"

namespace instep {
namespace {

template <typename Own, typename Wire, bool kPacks, typename Table>
__global__ void __launch_bounds__(tiles::kThreads) move_tiles(const __grid_constant__ Table table) {
  const uint32_t index = tiles::entry_of(table, blockIdx.x);
  const bool is_finite = tiles::move<Own, Wire, kPacks>(table, index, blockIdx.x, threadIdx.x);
  if (kPacks && !is_finite && table.non_finite != nullptr) table.non_finite[index] = true;
}

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(result));
}

// Arguments beyond 4 KiB need driver R530, the first for CUDA 12.1.
bool takes_large_tables() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12010;
}

template <typename Own, typename Wire, typename Table>
void launch_table(bool packs, const Table& table, void* stream) {
  const auto kernel =
      packs ? move_tiles<Own, Wire, true, Table> : move_tiles<Own, Wire, false, Table>;
  void* arguments[] = {const_cast<Table*>(&table)};
  check(cudaLaunchKernel(kernel, table.tiles, tiles::kThreads, arguments, 0,
                         static_cast<cudaStream_t>(stream)),
        "launch a packing kernel");
}

}  // namespace

const char* cuda_kernels_status() {
  return "built";
}

bool has_kernels_for(int device) {
  thread_local int proven = -1;
  cudaFuncAttributes attributes{};
  const auto kernel = move_tiles<float, float, true, tiles::Table<tiles::kSmallTable>>;
  // The build may have left out this device's architecture.
  if (cudaSetDevice(device) != cudaSuccess ||
      (proven != device && cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess)) {
    cudaGetLastError();
    return false;
  }
  proven = device;
  return true;
}

bool launch(const PackJob& job, void* stream) {
  return tiles::with_types(job, [&]<typename Own, typename Wire>(Own, Wire) {
    tiles::for_tables(job, sizeof(Own), takes_large_tables(), [&](const auto& table) {
      launch_table<Own, Wire>(job.packs, table, stream);
    });
  });
}

}  // namespace instep
