#include "kernels.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "allocator.h"
#include "device.h"
#include "findings.h"
#include "kernels/pack.cu"  // NOLINT(bugprone-suspicious-include)

namespace sim {
namespace {

std::atomic<bool> has_kernel_image = true;
thread_local std::vector<std::function<void()>> grids_of_job;

// The bytes that a job may touch, for the checker.
std::vector<Bytes> uses_of(const instep::PackJob& job) {
  std::vector<Bytes> uses;
  instep::tiles::with_types(job, [&]<typename Own, typename Wire>(Own, Wire) {
    for (const auto& [data, count, offset] : job.extents) {
      const Bytes own{data, count * sizeof(Own), !job.packs};
      const std::byte* flat = job.flat != nullptr ? job.flat + (offset * sizeof(Wire)) : data;
      uses.insert(uses.end(), {own, {flat, count * sizeof(Wire), job.packs}});
    }
  });
  if (job.non_finite != nullptr) uses.push_back({job.non_finite, job.extents.size(), true});
  return uses;
}

bool launch_checked(const instep::PackJob& job, void* stream) {
  if (!instep::launch(job, stream)) return false;
  count("packing kernels");
  enqueue_checked(id_of_handle(stream), job.packs ? "pack" : "unpack", uses_of(job),
                  [grids = std::exchange(grids_of_job, {})] {
                    for (const auto& grid : grids) grid();
                  });
  return true;
}

}  // namespace

void set_has_kernels(bool has_kernels) {
  has_kernel_image = has_kernels;
}

}  // namespace sim

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= sim::kDevices) return cudaErrorInvalidDevice;
  const c10::impl::VirtualGuardImpl devices(sim::kDeviceType);
  devices.setDevice({sim::kDeviceType, static_cast<c10::DeviceIndex>(device)});
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

bool cuda_on_cpu::has_kernel_image() {
  return sim::has_kernel_image;
}

cudaError_t cuda_on_cpu::enqueue(cudaStream_t stream, std::function<void()> grid) {
  if (sim::stream_of(sim::id_of_handle(stream)).device() != sim::current_device()) {
    return cudaErrorInvalidResourceHandle;
  }
  sim::grids_of_job.push_back(std::move(grid));
  return cudaSuccess;
}

extern "C" C10_EXPORT const instep::DeviceKernels instep_privateuse1_kernels{
    instep::has_kernels_for, sim::launch_checked};
