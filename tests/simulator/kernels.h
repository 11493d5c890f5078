// instep's CUDA kernels, compiled for the host and run on the simulator's streams.
#pragma once

namespace sim {

// Without them, instep packs with ATen's operations, as it does on ROCm and XPU.
void set_has_kernels(bool has_kernels);

}  // namespace sim
