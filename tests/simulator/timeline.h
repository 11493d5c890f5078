// A record of all that is queued on the device, from which benchmarks/virtual_clock.py works out
// how long it would take. Thread safe.
//
// From `start_timeline` on, the device only goes through the motions for large tensors: their
// memory is not touched, and work that uses them is recorded and not run. So whole models fit.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "streams.h"

namespace sim {

// The stream of an entry that the host carries out.
inline constexpr StreamId kHost = -1;

struct TimelineEntry {
  StreamId stream;
  uint32_t tick;  // its number on that stream
  std::string name;
  size_t bytes_read = 0;
  size_t bytes_written = 0;
  size_t tensors = 0;  // that it reads
  // Of a wait: the stream and tick that it waits for.
  std::pair<StreamId, uint32_t> after = {};
};

void start_timeline();
// Whether a tensor of this size is left untouched.
bool is_left_out(size_t bytes);
void add_to_timeline(TimelineEntry entry);
void add_wait_to_timeline(StreamId stream, uint32_t tick, const Event& awaited);
std::vector<TimelineEntry> take_timeline();

}  // namespace sim
