// The ControlChannel and the Transport for any process group.
#pragma once

#include <memory>

#include "transport/c10d/batch.h"
#include "transport/c10d/group.h"
#include "transport/control_channel.h"
#include "transport/device/device_ops.h"
#include "transport/transport.h"

namespace instep {

// Messages travel in tensors on `device`.
std::unique_ptr<ControlChannel> make_c10d_control(std::shared_ptr<Group> group, c10::Device device);

// For CPU tensors. There are at most `buffers` packing buffers, made on first use; a batch that
// finds none free waits for one.
std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group,
                                               BatchShape shape = {2 << 20, 4 << 20},
                                               size_t buffers = 4);

// For tensors on accelerators.
std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<DeviceOps> device_ops,
                                                 BatchShape shape = {8 << 20, 32 << 20});

}  // namespace instep
