// The device's memory, and the checker of every access to it. Thread safe.
//
// Two accesses to the same bytes, one of them a write, must be ordered. Memory belongs to the
// stream that was current when it was allocated, and as with a caching allocator, that stream may
// hand it out again as soon as it is freed. Fresh memory holds NaN.
#pragma once

#include <ATen/core/Tensor.h>

#include "streams.h"

namespace sim {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

// A CPU tensor over the same bytes, for a task to work on. It keeps them mapped, but does not keep
// the device's allocation from being freed.
at::Tensor host_alias(const at::Tensor& tensor);

struct Use {
  at::Tensor tensor;
  bool writes = false;
};

// The same for a kernel that is given pointers.
struct Bytes {
  const void* first;
  size_t count;
  bool writes = false;
};

// Queues `task`, and reports the earlier accesses that its `uses` race with.
Event enqueue_checked(StreamId stream, const std::string& name, const std::vector<Use>& uses,
                      std::function<void()> task);
Event enqueue_checked(StreamId stream, const std::string& name, const std::vector<Bytes>& uses,
                      std::function<void()> task);
void record_stream(const c10::DataPtr& data, StreamId stream);

int64_t allocated_bytes();
int64_t peak_bytes();
void reset_peak_bytes();

}  // namespace sim
