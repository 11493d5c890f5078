#pragma once

#include "transport/shm/executor.h"
#include "transport/transport.h"

namespace instep {

// A Transport for CPU tensors, on the executor's algorithm.
std::unique_ptr<Transport> make_host_transport(std::unique_ptr<Executor> executor, int rank,
                                               int size);

}  // namespace instep
