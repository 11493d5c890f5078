#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocator.h"
#include "findings.h"
#include "timeline.h"

namespace sim {
namespace {

thread_local c10::DeviceIndex device_of_thread = 0;
thread_local std::array<int, kDevices> streams_of_thread{};
thread_local const Event* recorded_instead = nullptr;
thread_local bool is_in_ignored_scope = false;
std::array<std::atomic<bool>, kDevices> has_context{};
const std::array<char, size_t{kDevices} * kStreamsPerDevice> native_handles{};

c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
  return device.has_index() ? device.index() : device_of_thread;
}

// Up to torch 2.14, CUDA's operations on events end by making the caller's device current again.
Event*& touch(void*& event) {
  make_context(current_device());
  return reinterpret_cast<Event*&>(event);
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return current_device(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    setDevice(device);
    return before;
  }
  void setDevice(c10::Device device) const override {
    make_context(device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) device_of_thread = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_of(current_stream(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_of(index_of(device) * kStreamsPerDevice);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool has_priority) const override {
    const Pool pool = has_priority ? Pool::kPriority : Pool::kOrdinary;
    return stream_of(next_from_pool(index_of(device), pool));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    streams_of_thread.at(stream.device_index()) = stream.id();
    return before;
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return const_cast<char*>(&native_handles.at(id_of(stream)));
  }
  bool queryStream(const c10::Stream& stream) const override {
    if (is_in_ignored_scope) return true;
    const Event end = sim::record(id_of(stream));
    if (!query(end)) return false;
    add_wait_to_timeline(kHost, 0, end);  // a host that asks about a stream is waiting for it
    return true;
  }
#ifdef __clang__
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif
  // NOLINTNEXTLINE(*-override): torch 2.11 has no such method
  bool isStreamCapturing(const c10::Stream&) const { return is_capturing(); }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(sim::record(id_of(stream)));
  }
  void synchronizeDevice(const c10::DeviceIndex device) const override {
    synchronize_device(index_of({kDeviceType, device}));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (!is_in_ignored_scope) record_stream(data, id_of(stream));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex,
              const c10::EventFlag) const override {
    Event*& own = touch(*event);
    if (own == nullptr) own = new Event;
    *own = recorded_instead != nullptr ? *recorded_instead : sim::record(id_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr && !is_in_ignored_scope) wait_event(id_of(stream), *touch(event));
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    if (event != nullptr) delete touch(event);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || query(*static_cast<Event*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronize(*static_cast<Event*>(event));
  }
  double elapsedTime(void*, void*, const c10::DeviceIndex) const override { return 0; }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context.at(device); }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

}  // namespace

void register_device() {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  c10::SetAllocator(kDeviceType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

c10::Device current_device() {
  return {kDeviceType, device_of_thread};
}

StreamId current_stream(c10::Device device) {
  return (index_of(device) * kStreamsPerDevice) + streams_of_thread.at(index_of(device));
}

StreamId id_of(c10::Stream stream) {
  return (stream.device_index() * kStreamsPerDevice) + static_cast<StreamId>(stream.id());
}

StreamId id_of_handle(const void* native_handle) {
  return static_cast<StreamId>(static_cast<const char*>(native_handle) - native_handles.data());
}

c10::Stream stream_of(StreamId id) {
  const c10::Device device(kDeviceType, static_cast<c10::DeviceIndex>(id / kStreamsPerDevice));
  return c10::Stream(c10::Stream::UNSAFE, device, id % kStreamsPerDevice);
}

void make_context(c10::Device device) {
  has_context.at(index_of(device)) = true;
}

std::set<int> contexts() {
  std::set<int> devices;
  for (int device = 0; device < kDevices; ++device) {
    if (has_context.at(device)) devices.insert(device);
  }
  return devices;
}

RecordAs::RecordAs(const Event& event) {
  recorded_instead = &event;
}

RecordAs::~RecordAs() {
  recorded_instead = nullptr;
}

void ignore_ordering_in(const std::string& scope) {
  static const std::string* ignored = nullptr;
  TORCH_CHECK(ignored == nullptr, "only one scope can be ignored");
  ignored = new std::string(scope);
  const auto enter = [](const at::RecordFunction& entered) -> std::unique_ptr<at::ObserverContext> {
    is_in_ignored_scope = *ignored == entered.name();
    if (is_in_ignored_scope) count("ignored");
    return nullptr;
  };
  const auto leave = [](const at::RecordFunction&, at::ObserverContext*) {
    is_in_ignored_scope = false;
  };
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::USER_SCOPE}));
}

bool is_ordering_ignored() {
  return is_in_ignored_scope;
}

}  // namespace sim
