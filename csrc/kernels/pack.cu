#include <cuda_runtime.h>

#include <string>

#include "kernels/tiles.h"
#include "log/errors.h"

namespace instep {
namespace {

template <typename Own, typename Wire, bool kPacks, typename Table>
__global__ void __launch_bounds__(tiles::kThreads) move_tiles(const __grid_constant__ Table table) {
  const uint32_t index = tiles::entry_of(table, blockIdx.x);
  const bool is_finite = tiles::move<Own, Wire, kPacks>(table, index, blockIdx.x, threadIdx.x);
  if (!kPacks || table.suspect == nullptr) return;
  // The cell is in host memory, so it is touched only when there is news, and once per block.
  if (__syncthreads_and(is_finite) == 0 && threadIdx.x == 0) {
    atomicMin(reinterpret_cast<unsigned long long*>(table.suspect), table.first_key + index);
  }
}

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(result));
}

// The build may have left out this device's architecture.
bool runs_on_current_device(int device) {
  thread_local int proven = -1;
  if (proven == device) return true;
  cudaFuncAttributes attributes{};
  const auto kernel = move_tiles<float, float, true, tiles::Table<tiles::kSmallTable>>;
  if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  proven = device;
  return true;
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

bool launch(const PackJob& job, int device, void* stream) {
  if (cudaSetDevice(device) != cudaSuccess || !runs_on_current_device(device)) return false;
  return tiles::with_types(job, [&]<typename Own, typename Wire>(Own, Wire) {
    tiles::for_tables(job, sizeof(Own), [&](const auto& table) {
      launch_table<Own, Wire>(job.packs, table, stream);
    });
  });
}

uint64_t* new_suspect_cell() {
  void* cell = nullptr;
  if (cudaHostAlloc(&cell, sizeof kNoSuspect, cudaHostAllocPortable | cudaHostAllocMapped) !=
      cudaSuccess) {
    return nullptr;
  }
  return new (cell) uint64_t(kNoSuspect);
}

}  // namespace instep
