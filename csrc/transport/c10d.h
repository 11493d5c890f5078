// The Mailbox and the Transport for any process group.
#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/mailbox.h"
#include "transport/transport.h"

namespace instep {

// Messages travel in tensors on `device`.
std::unique_ptr<Mailbox> make_c10d_mailbox(std::shared_ptr<Group> group, c10::Device device);

// Tensors of `in_place_bytes` or more travel where they lie. Smaller ones are packed into at most
// `buffers` buffers per device, made on first use; an exchange that finds none free waits its turn.
struct PoolShape {
  size_t in_place_bytes = size_t{2} << 20;
  size_t buffer_bytes = size_t{4} << 20;  // at least in_place_bytes
  size_t buffers = 4;
};

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group, PoolShape pool = {});

// Sends CPU tensors through `cpu` and all others through `accelerator`.
std::unique_ptr<Transport> route_by_device(std::unique_ptr<Transport> cpu,
                                           std::unique_ptr<Transport> accelerator);

}  // namespace instep
