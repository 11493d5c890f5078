// Streams of any accelerator, through c10's device-neutral interface.
//
// Each function that orders work takes the name of a profiler scope, which says what it waits for.
// The tests take out each name's ordering in turn, and expect a race.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <span>
#include <vector>

#include "transport/waiter.h"

namespace instep {

c10::Stream current_stream(c10::Device device);

// Work queued on `waiting` from now on runs after what `ahead` holds now. The host does not wait.
void wait_stream(const char* scope, c10::Stream waiting, c10::Stream ahead);
// The host waits until `stream` is idle. Unlike a synchronize, that can be explained and ended.
void poll_stream(const char* scope, c10::Stream stream, Waiter& waiter);
// For a tensor that the current stream has used and that is about to be freed. It may have been
// allocated on another stream, which would otherwise hand out its memory too soon.
void record_stream(const char* scope, const at::Tensor& tensor);

// Whether the device's current stream is being captured into a graph.
bool is_capturing(c10::Device device);
// torch 2.11 can be asked that only in Python, so the bindings supply a function that does.
void set_capture_query(bool (*query)(c10::Device));

// Not thread safe.
class StreamSet {
 public:
  void add(c10::Stream stream);
  // With the default stream of each device, which a thread uses unless it is told otherwise.
  void add_current_and_default(c10::Device device);
  std::span<const c10::Stream> streams() const { return streams_; }
  // Whether all are idle within `limit`.
  bool become_idle(Seconds limit) const;

 private:
  std::vector<c10::Stream> streams_;
};

// A copy of a tensor that is on its way to the host, on the stream that was current.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& tensor);
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy();

  c10::Device device() const { return device_; }
  // Undefined until it has arrived.
  at::Tensor get() const;

 private:
  const c10::Device device_;
  at::Tensor on_host_;
  std::optional<c10::Event> arrival_;
};

}  // namespace instep
