// The Transports on a c10d process group. Both cut a collective by sizes alone, so that all ranks
// cut alike. Where the backend only sums, scaling comes first, so that 16-bit numbers do not
// overflow.
#pragma once

#include "transport/c10d/device_calls.h"
#include "transport/c10d/group.h"
#include "transport/device/device_ops.h"

namespace instep {

// CPU tensors of `in_place_bytes` or more are all-reduced and broadcast where they lie. The rest is
// packed into buffers, which are made on first use. A batch that finds none free waits for one.
struct BatchLimits {
  size_t in_place_bytes = 2 << 20;
  size_t buffer_bytes = 4 << 20;  // at least in_place_bytes
  size_t buffers = 4;
};

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group,
                                               BatchLimits limits = {});

// For tensors on accelerators.
std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<DeviceOps> device_ops,
                                                 CallLimits limits = {});

}  // namespace instep
