// The device as c10 sees it: PrivateUse1, with a current device and stream for each thread.
#pragma once

#include <c10/core/Stream.h>

#include <set>

#include "streams.h"

namespace sim {

inline constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;

void register_device();

c10::Device current_device();
StreamId current_stream(c10::Device device);
StreamId id_of(c10::Stream stream);
StreamId id_of_handle(const void* native_handle);
c10::Stream stream_of(StreamId id);

// As with CUDA, allocating on a device or making it current gives this process a context there.
void make_context(c10::Device device);
std::set<int> contexts();

// While this lives, an event that this thread records stands for `event`.
class RecordAs {
 public:
  explicit RecordAs(const Event& event);
  RecordAs(const RecordAs&) = delete;
  RecordAs& operator=(const RecordAs&) = delete;
  ~RecordAs();
};

// From now on, waits and record_stream calls inside a profiler scope of this name do nothing.
void ignore_ordering_in(const std::string& scope);
bool is_ordering_ignored();

}  // namespace sim
