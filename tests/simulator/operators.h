#pragma once

namespace sim {

// Makes the host wait for the whole device before each kernel, as CUDA may before a kernel's first
// launch, or to retry an allocation.
void set_blocking_launches(bool blocking);

}  // namespace sim
