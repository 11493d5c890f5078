#include "timeline.h"

#include <ATen/record_function.h>

#include <atomic>
#include <mutex>

namespace sim {
namespace {

constexpr size_t kLargestComputed = size_t{64} << 10;

std::atomic<bool> is_recording = false;
std::atomic<uint64_t> kernels_seen = 0;
thread_local uint64_t kernel_of_thread = 0;

struct Timeline {
  std::mutex mutex;
  std::vector<TimelineEntry> entries;
};

Timeline& timeline() {
  static auto* const timeline = new Timeline;
  return *timeline;
}

bool is_packing(const at::RecordFunction& scope) {
  const std::string_view name = scope.name();
  return name == "instep::pack" || name == "instep::unpack";
}

}  // namespace

void start_timeline() {
  if (is_recording.exchange(true)) return;
  const auto enter = [](const at::RecordFunction& scope) -> std::unique_ptr<at::ObserverContext> {
    if (is_packing(scope)) kernel_of_thread = ++kernels_seen;
    return nullptr;
  };
  const auto leave = [](const at::RecordFunction& scope, at::ObserverContext*) {
    if (is_packing(scope)) kernel_of_thread = 0;
  };
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::USER_SCOPE}));
}

bool is_left_out(size_t bytes) {
  return is_recording && bytes > kLargestComputed;
}

void add_to_timeline(TimelineEntry entry) {
  if (!is_recording) return;
  entry.kernel = kernel_of_thread;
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
