// The transports, offered to torch as a c10d backend for CPU tensors.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/communicator.h"

namespace instep {

// What instep does not run itself goes to `gloo`, a backend among the same ranks. `keep_alive` is
// held until the backend is gone.
//
// `waitForPendingWorks` completes all that was issued, `abort` makes it fail, and `shutdown` does
// the one and then the other, and tells the other ranks. One of the last two must be called before
// the interpreter ends.
c10::intrusive_ptr<c10d::Backend> make_backend(std::shared_ptr<Communicator> comm,
                                               c10::intrusive_ptr<c10d::Backend> gloo,
                                               std::shared_ptr<void> keep_alive);

}  // namespace instep
