#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace sim {

// A c10d backend for the device, which calls itself `name` and moves its data through `gloo`.
//
// It behaves as NCCL does. Collectives run on a stream of their own in the order they were issued,
// a future completes as soon as its collective is queued, and `wait` only orders the current
// stream. A collective whose peer is gone stalls until `abort`. Collectives that do not match are a
// finding. Under the name "gloo", `wait` and futures wait for the data instead.
c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                               const c10::intrusive_ptr<c10d::Store>& store,
                                               const std::string& name, double timeout_seconds);

// From now on, collectives that do not match are no finding. They stall until aborted, as on NCCL.
void stall_on_mismatch();

}  // namespace sim
