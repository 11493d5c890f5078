// Everything that ranks on one host share, in one segment.
#pragma once

#include <memory>

#include "transport/mailbox.h"
#include "transport/segment.h"
#include "transport/transport.h"

namespace instep {

size_t shm_segment_bytes(int size);

std::unique_ptr<Mailbox> make_shm_mailbox(const std::shared_ptr<Segment>& segment, int rank,
                                          int size);

// For CPU tensors. See RingDriver for `use_worker`.
std::unique_ptr<Transport> make_shm_transport(const std::shared_ptr<Segment>& segment, int rank,
                                              int size, bool use_worker);

}  // namespace instep
