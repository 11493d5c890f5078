// Each stream is a thread with a queue, so work really runs after the host has gone on. Vector
// clocks say which work is certain to precede which, whatever order it happens to run in. Thread
// safe.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

namespace sim {

inline constexpr int kDevices = 2;
// A device has its default stream, then pools of these three kinds.
enum class Pool : uint8_t { kOrdinary, kPriority, kBackend };
inline constexpr int kPoolSize = 16;
inline constexpr int kStreamsPerDevice = 1 + (3 * kPoolSize);

// Counted over all devices.
using StreamId = int;
StreamId next_from_pool(int device, Pool pool);
std::string name_of(StreamId stream);

// By stream, how many of its tasks are certain to have ended.
using Clock = std::array<uint32_t, size_t{kDevices} * kStreamsPerDevice>;

struct Event {
  StreamId stream = 0;
  Clock clock{};
};

// Queues `task`, and returns the event of its end. An exception from it is a finding.
Event enqueue(StreamId stream, std::function<void()> task);
Event record(StreamId stream);
void wait_event(StreamId stream, const Event& event);
// Whether the host has seen the `tick`-th task of `stream` end.
bool host_has_seen(StreamId stream, uint32_t tick);

// What a program can do. Work queued after a success is ordered after the event.
bool query(const Event& event);
void synchronize(const Event& event);
void synchronize_device(int device);

// The same for the simulator's own use. They order nothing.
bool has_passed(const Event& event);
void await(const Event& event);

// Nothing is recorded, but as in a real capture the host may not ask how far the device is.
void set_capturing(bool capturing);
bool is_capturing();

}  // namespace sim
