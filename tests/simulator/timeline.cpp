#include "timeline.h"

#include <atomic>
#include <mutex>

namespace sim {
namespace {

constexpr size_t kLargestComputed = size_t{64} << 10;

std::atomic<bool> is_recording = false;

struct Timeline {
  std::mutex mutex;
  std::vector<TimelineEntry> entries;
};

Timeline& timeline() {
  static auto* const timeline = new Timeline;
  return *timeline;
}

}  // namespace

void start_timeline() {
  is_recording = true;
}

bool is_left_out(size_t bytes) {
  return is_recording && bytes > kLargestComputed;
}

void add_to_timeline(TimelineEntry entry) {
  if (!is_recording) return;
  const std::scoped_lock lock(timeline().mutex);
  timeline().entries.push_back(std::move(entry));
}

void add_wait_to_timeline(StreamId stream, uint32_t tick, const Event& awaited) {
  add_to_timeline({stream, tick, "wait", 0, 0, 0, {awaited.stream, awaited.clock[awaited.stream]}});
}

std::vector<TimelineEntry> take_timeline() {
  const std::scoped_lock lock(timeline().mutex);
  return std::exchange(timeline().entries, {});
}

}  // namespace sim
