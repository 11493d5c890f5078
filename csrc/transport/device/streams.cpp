// Up to torch 2.14, each operation on a CUDA event ends by making the caller's device current
// again. That creates a context on card 0 in a script that never called set_device, so here events
// are used and destroyed only under a DeviceGuard.
#include "transport/device/streams.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <thread>

namespace instep {
namespace {

std::atomic<bool (*)(c10::Device)> capture_query = nullptr;

// Returns false if `stream` is still busy at `deadline`.
bool poll_until(c10::Stream stream, Seconds deadline) {
  const Seconds since = now();
  while (!stream.query()) {
    if (now() >= deadline) return false;
    // The device may idle until this returns.
    std::this_thread::sleep_for(std::chrono::duration<double>((now() - since) / 1024));
  }
  return true;
}

template <typename Stream>
bool is_being_captured(Stream stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    const auto query = capture_query.load();
    const c10::DeviceGuard guard(stream.device());
    return query != nullptr && query(stream.device());
  }
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void wait_stream(const char* scope, c10::Stream waiting, c10::Stream ahead) {
  if (waiting == ahead) return;
  RECORD_USER_SCOPE(scope);
  const c10::DeviceGuard outlives_event(ahead.device());
  c10::Event event(ahead.device_type());
  event.record(ahead);
  event.block(waiting);
}

void poll_stream(const char* scope, c10::Stream stream, Waiter& waiter) {
  RECORD_USER_SCOPE(scope);
  const Seconds since = now();
  while (!poll_until(stream, now() + kTick)) waiter.still_waiting(since);
}

void record_stream(const char* scope, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu() || tensor.layout() != at::kStrided) return;
  RECORD_USER_SCOPE(scope);
  tensor.record_stream(current_stream(tensor.device()));
}

bool is_capturing(c10::Device device) {
  return !device.is_cpu() && is_being_captured(current_stream(device));
}

void set_capture_query(bool (*query)(c10::Device)) {
  capture_query = query;
}

void StreamSet::add(c10::Stream stream) {
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void StreamSet::add_current_and_default(c10::Device device) {
  add(current_stream(device));
  add(c10::Stream(c10::Stream::DEFAULT, device));
}

bool StreamSet::become_idle(Seconds limit) const {
  const Seconds deadline = now() + limit;
  try {
    return std::ranges::all_of(streams_, [&](c10::Stream s) { return poll_until(s, deadline); });
  } catch (const std::exception&) {
    return false;  // the device has failed, or the stream is being captured
  }
}

HostCopy::HostCopy(const at::Tensor& tensor) : device_(tensor.device()), on_host_(tensor) {
  if (device_.is_cpu()) return;
  const c10::DeviceGuard guard(device_);
  on_host_ = at::empty(tensor.sizes(), at::TensorOptions(tensor.dtype()).pinned_memory(true));
  on_host_.copy_(tensor, /*non_blocking=*/true);
  arrival_.emplace(device_.type()).record(current_stream(device_));
}

HostCopy::~HostCopy() {
  const c10::DeviceGuard guard(device_);
  arrival_.reset();
  on_host_.reset();  // the pinned allocator records events of its own
}

at::Tensor HostCopy::get() const {
  return !arrival_ || arrival_->query() ? on_host_ : at::Tensor();
}

}  // namespace instep
