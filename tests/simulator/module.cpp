#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>

#include "allocator.h"
#include "backend.h"
#include "device.h"
#include "findings.h"
#include "kernels.h"
#include "operators.h"
#include "timeline.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace sim {
namespace {

std::atomic<bool> is_held = false;

void sleep_for(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

void delay_stream(double seconds) {
  enqueue(current_stream(current_device()), [seconds] { sleep_for(seconds); });
}

void hold_stream() {
  is_held = true;
  enqueue(current_stream(current_device()), [] {
    while (is_held) sleep_for(0.002);
  });
}

// Stands on the timeline for a kernel of the model's.
void mark_stream(const std::string& name) {
  enqueue_checked(current_stream(current_device()), name, std::vector<Use>(), [] {});
}

}  // namespace
}  // namespace sim

PYBIND11_MODULE(_simulator, module) {
  using namespace sim;
  register_device();
  module.attr("device_count") = kDevices;
  module.def("make_backend", make_backend);
  module.def("stall_on_mismatch", stall_on_mismatch);
  module.def("take_findings", take_findings);
  module.def("take_counts", take_counts);
  module.def("peak_bytes", peak_bytes);
  module.def("reset_peak_bytes", reset_peak_bytes);
  module.def("allocated_bytes", allocated_bytes);
  module.def("contexts", contexts);
  module.def("delay_stream", delay_stream);
  module.def("hold_stream", hold_stream);
  module.def("release_streams", [] { is_held = false; });
  module.def("set_blocking_launches", set_blocking_launches);
  module.def("set_has_kernels", set_has_kernels);
  module.def("set_capturing", set_capturing);
  module.def("is_capturing", is_capturing);
  module.def("ignore_ordering_in", ignore_ordering_in);
  module.def("start_timeline", start_timeline);
  module.def("mark_stream", mark_stream);
  module.def("take_timeline", take_timeline);
  pybind11::class_<TimelineEntry>(module, "TimelineEntry")
      .def_readonly("stream", &TimelineEntry::stream)
      .def_readonly("tick", &TimelineEntry::tick)
      .def_readonly("name", &TimelineEntry::name)
      .def_readonly("bytes_read", &TimelineEntry::bytes_read)
      .def_readonly("bytes_written", &TimelineEntry::bytes_written)
      .def_readonly("tensors", &TimelineEntry::tensors)
      .def_readonly("after", &TimelineEntry::after);
}
