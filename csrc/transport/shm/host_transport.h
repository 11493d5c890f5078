#pragma once

#include "transport/shm/executor.h"
#include "transport/transport.h"

namespace instep {

// A Transport for CPU tensors, on the executor's algorithm.
std::unique_ptr<Transport> make_engine_transport(std::unique_ptr<Driver> driver, int rank,
                                                 int size);

}  // namespace instep
