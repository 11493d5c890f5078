// What must happen on the thread that calls the autograd engine, and cannot on its device threads.
#include <csignal>

#include "bindings/python.h"
#include "reducer/backward_call.h"

namespace instep {
namespace {

bool is_main_thread() {
  return gettid() == getpid();
}

// Python runs signal handlers on the main thread alone, which sleeps while a device's thread runs
// backward. While this lives, Ctrl-C is counted on its way to Python.
class InterruptCounter {
 public:
  InterruptCounter() {
    sigaction(SIGINT, nullptr, &before);
    if (before.sa_handler == SIG_DFL || before.sa_handler == SIG_IGN) return;
    struct sigaction counting = before;
    counting.sa_flags |= SA_SIGINFO;
    counting.sa_sigaction = count;
    sigaction(SIGINT, &counting, nullptr);
  }
  InterruptCounter(const InterruptCounter&) = delete;
  InterruptCounter& operator=(const InterruptCounter&) = delete;
  ~InterruptCounter() {
    struct sigaction installed{};
    sigaction(SIGINT, nullptr, &installed);
    if (installed.sa_sigaction == count) sigaction(SIGINT, &before, nullptr);
    interrupts = 0;
    has_ended_wait = false;
  }

  static inline std::atomic<int> interrupts = 0;
  static inline std::atomic<bool> has_ended_wait = false;

 private:
  static void count(int signal, siginfo_t* info, void* context) {
    if ((before.sa_flags & SA_SIGINFO) != 0) {
      before.sa_sigaction(signal, info, context);
    } else {
      before.sa_handler(signal);
    }
    ++interrupts;  // after Python's, so that whoever sees it finds Python's flag set too
  }

  static inline struct sigaction before{};
};

// A handler of the user's own may only want training to stop after this step, so it takes a second
// Ctrl-C to break the step off. Needs the GIL.
bool is_interrupted() {
  const int interrupts = InterruptCounter::interrupts;
  if (interrupts != 1) return interrupts > 1;
  const py::module_ signal = py::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

py::object run_backward(const py::object& engine, const py::args& args, const py::kwargs& kwargs) {
  const auto call = std::make_shared<BackwardCall>();
  std::optional<InterruptCounter> counter;
  if (is_main_thread() && task::id() == task::kNone) counter.emplace();
  const auto end = [&](bool at_once) {
    const py::gil_scoped_release release;
    call->end(at_once);
  };
  py::object result;
  try {
    call->run([&] { result = engine(*args, **kwargs); });
  } catch (const py::error_already_set&) {
    end(/*at_once=*/counter && InterruptCounter::has_ended_wait);
    // Or a Ctrl-C that has ended a wait would be raised a second time, somewhere in the caller.
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    throw;
  }
  end(/*at_once=*/false);
  call->mark_results([&] { return find_outputs(result); });
  return result;
}

}  // namespace

void check_signals() {
  if (is_main_thread()) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  } else if (InterruptCounter::interrupts > 0 && task::id() != task::kNone) {
    const py::gil_scoped_acquire gil;
    if (!is_interrupted()) return;
    InterruptCounter::has_ended_wait = true;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

void bind_engine(py::module_& module) {
  module.def("around_backward", [](const py::object& engine) {
    return py::cpp_function([engine](const py::args& args, const py::kwargs& kwargs) {
      return run_backward(engine, args, kwargs);
    });
  });
}

}  // namespace instep
