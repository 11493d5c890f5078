#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include "autograd/engine.h"
#include "bindings/python.h"
#include "kernels/device.h"
#include "memory/cpu_allocator.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

// The Python classes, which live as long as the process.
struct ErrorClasses {
  PyObject* error;
  PyObject* mismatch;
  PyObject* desync;
  PyObject* peer_lost;
} classes;

// Texts may have been cut in the middle of a character, or come from a file name.
py::str decode_text(const std::string& text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

// Sets the Python exception that matches one of our errors, and rethrows anything else.
void set_python_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = classes.error;
    if (dynamic_cast<const MismatchError*>(&error) != nullptr) type = classes.mismatch;
    if (dynamic_cast<const DesyncError*>(&error) != nullptr) type = classes.desync;
    if (dynamic_cast<const PeerLostError*>(&error) != nullptr) type = classes.peer_lost;
    PyErr_SetObject(type, decode_text(error.what()).ptr());
  }
}

void throw_as_python_error(const std::exception_ptr& thrown) {
  const py::gil_scoped_acquire gil;
  set_python_error(thrown);
  throw py::error_already_set();
}

PyObject* add_error(py::module_& module, const std::string& name, PyObject* base, const char* doc) {
  PyObject* type = PyErr_NewExceptionWithDoc(("instep." + name).c_str(), doc, base, nullptr);
  module.add_object(name.c_str(), type);
  return type;
}

bool ask_python_about_capture(c10::Device device) {
  const py::gil_scoped_acquire gil;
  const py::object module = py::module_::import("torch").attr("get_device_module")(device);
  const py::object ask = py::getattr(module, "is_current_stream_capturing", py::none());
  return !ask.is_none() && ask().cast<bool>();
}

// The name and address of each interface that is up, which Python's library cannot list.
std::vector<std::pair<std::string, std::string>> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    char address[NI_MAXHOST];
    if (entry->ifa_addr != nullptr && (entry->ifa_flags & IFF_UP) != 0 &&
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), address, sizeof address, nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      found.emplace_back(entry->ifa_name, address);
    }
  }
  return found;
}

}  // namespace

void drop_from_any_thread(PyObject* object) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_DECREF(object);
  PyGILState_Release(state);
}

py::object WeakObject::require() const {
  py::object object = get();
  if (object.is_none()) throw Error("the wrapper was dropped in the middle of a step.");
  return object;
}

void PythonLogger::record(const Event& event) {
  const py::gil_scoped_acquire gil;
  call_without_unwinding("instep.Logger", [&] {
    if (const py::object receiver = receiver_.get(); !receiver.is_none()) {
      receiver.attr("_receive")(event.kind, decode_text(event.message), event.fields);
    }
  });
}

void bind_errors_and_logger(py::module_& module) {
  classes.error = add_error(module, "Error", PyExc_RuntimeError, "The base of instep's errors.");
  classes.mismatch =
      add_error(module, "MismatchError", classes.error, "Ranks do not hold the same model.");
  classes.desync = add_error(module, "DesyncError", classes.error,
                             "Ranks are alive but no longer doing the same thing.");
  classes.peer_lost = add_error(module, "PeerLostError", classes.error,
                                "A rank died, or did not arrive before the deadline.");
  // Not a local one, since the backend's errors leave through torch's own bindings.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  py::register_exception_translator([](std::exception_ptr thrown) { set_python_error(thrown); });
  set_translator(throw_as_python_error);

  py::class_<PythonLogger, LoggerHandle>(module, "LoggerHandle")
      .def(py::init<py::handle>())
      .def("set_wants_steps", &PythonLogger::set_wants_steps);
}

}  // namespace instep

PYBIND11_MODULE(_C, module) {
  module.attr("vector_level") = instep::kernels().name;
  module.attr("cuda_kernels") = instep::cuda_kernels_status();
  instep::bind_errors_and_logger(module);
  instep::bind_functions(module);
  instep::bind_connection(module);
  instep::bind_reducer(module);
  instep::bind_optimizer(module);
  instep::bind_walks(module);
  instep::bind_engine(module);
  module.def("list_interfaces", instep::list_interfaces);
  module.def("keep_freed_memory", instep::keep_freed_memory);
  module.def("kept_bytes", instep::kept_bytes);
  instep::set_capture_query(instep::ask_python_about_capture);
}
