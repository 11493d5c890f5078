#include "streams.h"

#include <Python.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "findings.h"
#include "timeline.h"

namespace sim {
namespace {

struct Queue {
  Clock clock{};  // as of its last task
  uint32_t done = 0;
  bool has_thread = false;
  std::deque<std::function<void()>> tasks;
  std::condition_variable has_task;
  std::condition_variable has_moved;
};

struct Streams {
  std::mutex mutex;  // guards all below
  std::array<Queue, std::tuple_size_v<Clock>> queues;
  Clock host{};
  int taken[kDevices][3] = {};
};

Streams& streams() {
  static auto* const streams = new Streams;
  return *streams;
}

std::atomic<bool> capture_is_on = false;

void merge(Clock& into, const Clock& from) {
  std::ranges::transform(into, from, into.begin(), [](auto a, auto b) { return std::max(a, b); });
}

void run(const std::function<void()>& task) {
  try {
    task();
  } catch (const std::exception& error) {
    report(std::string("a kernel failed: ") + error.what());
  }
}

void serve(Queue& queue) {
  const c10::InferenceMode may_write_any_tensor;
  std::unique_lock lock(streams().mutex);
  while (true) {
    queue.has_task.wait(lock, [&] { return !queue.tasks.empty(); });
    std::function<void()> task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    run(std::exchange(task, {}));
    lock.lock();
    ++queue.done;
    queue.has_moved.notify_all();
  }
}

Event enqueue_after(const Event* after, StreamId stream, std::function<void()> task) {
  const std::scoped_lock lock(streams().mutex);
  Queue& queue = streams().queues.at(stream);
  if (after != nullptr) merge(queue.clock, after->clock);
  ++queue.clock[stream];
  queue.tasks.push_back(std::move(task));
  // Only now, so that a process that has not used the device can be forked.
  if (!std::exchange(queue.has_thread, true)) std::thread(serve, std::ref(queue)).detach();
  queue.has_task.notify_one();
  return {stream, queue.clock};
}

void show_to_host(const Event& event) {
  if (capture_is_on) report("the host asked how far the device is during a capture");
  const std::scoped_lock lock(streams().mutex);
  merge(streams().host, event.clock);
}

}  // namespace

StreamId next_from_pool(int device, Pool pool) {
  const std::scoped_lock lock(streams().mutex);
  const int kind = static_cast<int>(pool);
  const int place = streams().taken[device][kind]++ % kPoolSize;
  return (device * kStreamsPerDevice) + 1 + (kind * kPoolSize) + place;
}

std::string name_of(StreamId stream) {
  constexpr std::array kPools{"stream ", "priority stream ", "backend stream "};
  const int number = stream % kStreamsPerDevice;
  return (number == 0 ? "the default stream"
                      : kPools.at((number - 1) / kPoolSize) + std::to_string(number)) +
         " of sim:" + std::to_string(stream / kStreamsPerDevice);
}

Event enqueue(StreamId stream, std::function<void()> task) {
  return enqueue_after(nullptr, stream, std::move(task));
}

Event record(StreamId stream) {
  const std::scoped_lock lock(streams().mutex);
  return {stream, streams().queues.at(stream).clock};
}

void wait_event(StreamId stream, const Event& event) {
  if (stream == event.stream) return;
  const Event end = enqueue_after(&event, stream, [event] { await(event); });
  add_wait_to_timeline(stream, end.clock[stream], event);
}

bool host_has_seen(StreamId stream, uint32_t tick) {
  const std::scoped_lock lock(streams().mutex);
  return tick <= streams().host.at(stream);
}

bool query(const Event& event) {
  const bool is_done = has_passed(event);
  show_to_host(is_done ? event : Event{});
  return is_done;
}

void synchronize(const Event& event) {
  count("host waits");
  add_wait_to_timeline(kHost, 0, event);
  await(event);
  show_to_host(event);
}

void synchronize_device(int device) {
  for (int number = 0; number < kStreamsPerDevice; ++number) {
    const Event end = record((device * kStreamsPerDevice) + number);
    if (!host_has_seen(end.stream, end.clock[end.stream])) synchronize(end);
  }
}

bool has_passed(const Event& event) {
  const std::scoped_lock lock(streams().mutex);
  return streams().queues[event.stream].done >= event.clock[event.stream];
}

void await(const Event& event) {
  if (has_passed(event)) return;
  PyThreadState* python = PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  {
    std::unique_lock lock(streams().mutex);
    Queue& queue = streams().queues[event.stream];
    queue.has_moved.wait(lock, [&] { return queue.done >= event.clock[event.stream]; });
  }
  if (python != nullptr) PyEval_RestoreThread(python);
}

void set_capturing(bool capturing) {
  capture_is_on = capturing;
}

bool is_capturing() {
  return capture_is_on;
}

}  // namespace sim
