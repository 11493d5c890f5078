// The transports, offered to torch as a c10d backend for CPU tensors.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/communicator.h"

namespace instep {

struct MadeBackend {
  c10::intrusive_ptr<c10d::Backend> backend;
  // Ends its thread, if it is still there, after what was issued has completed or been made to
  // fail.
  std::function<void(bool finishes)> stop;
};

// What instep does not run itself goes to `gloo`, a backend among the same ranks. `keep_alive` is
// held until the backend is gone.
//
// `waitForPendingWorks` completes all that was issued, `abort` makes it fail, and `shutdown` does
// the one and then the other, and tells the other ranks. One of the last two, or `stop`, must be
// called before the interpreter ends.
MadeBackend make_backend(std::shared_ptr<Communicator> comm, c10::intrusive_ptr<c10d::Backend> gloo,
                         std::shared_ptr<void> keep_alive);

}  // namespace instep
