#include "transport/streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>

namespace instep {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void order_after(c10::Stream waiting, c10::Stream ahead) {
  if (waiting == ahead) return;
  c10::Event event(ahead.device_type());
  event.record(ahead);
  event.block(waiting);
}

bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  // torch 2.11 cannot be asked without CUDA's headers. The driver, which it has loaded, can.
  static const auto ask = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* function = driver != nullptr ? dlsym(driver, "cuStreamIsCapturing") : nullptr;
    return reinterpret_cast<int (*)(void*, int*)>(function);
  }();
  int status = 0;
  return ask != nullptr && ask(current_stream(device).native_handle(), &status) == 0 && status != 0;
}

void Producers::note_current(c10::Device device) {
  const c10::Stream stream = current_stream(device);
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void Producers::order_current() const {
  for (const c10::Stream stream : streams_) order_after(current_stream(stream.device()), stream);
}

}  // namespace instep
