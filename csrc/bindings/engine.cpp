// What the reducer needs to know of the Python around the autograd engine, and inside it.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_hook.h>

#include <csignal>

#include "autograd/backward_call.h"
#include "bindings/python.h"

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
    // Consume a pending Ctrl-C now. Otherwise one that has ended a wait would be raised again
    // later.
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    throw;
  }
  end(/*at_once=*/false);
  call->mark_results([&] { return find_outputs(result); });
  return result;
}

// torch does not export its classes of Python hooks, so they are known by name. Removing a hook
// only empties their dict, whose size can be read without the GIL.
template <typename PythonHook, typename Hook>
bool is_live(const std::unique_ptr<Hook>& hook) {
  const Hook* any = hook.get();
  return any != nullptr &&
         std::string_view(typeid(*any).name()).find("PyFunction") != std::string_view::npos &&
         PyDict_GET_SIZE(static_cast<const PythonHook*>(any)->dict) > 0;
}

bool has_python_hooks(torch::autograd::Node& node) {
  namespace ag = torch::autograd;
  return std::ranges::any_of(node.tensor_pre_hooks(),
                             is_live<ag::PyFunctionTensorPreHook, ag::FunctionPreHook>) ||
         std::ranges::any_of(node.pre_hooks(),
                             is_live<ag::PyFunctionPreHook, ag::FunctionPreHook>) ||
         std::ranges::any_of(node.post_hooks(),
                             is_live<ag::PyFunctionPostHook, ag::FunctionPostHook>) ||
         is_live<ag::PyFunctionTensorPostAccGradHooks>(node.tensor_post_acc_grad_hooks());
}

// The engine enters a Function's backward through a method `apply`, and a hook directly.
bool is_called_from_function() {
  const py::gil_scoped_acquire gil;
  const auto name_of = [](const py::object& frame) {
    return frame.attr("f_code").attr("co_name").cast<std::string>();
  };
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame) return true;  // the engine has moved a deeply nested task to a thread of its own
  for (py::object caller = frame.attr("f_back");
       !caller.is_none() && name_of(caller) != "_engine_run_backward";
       caller = frame.attr("f_back")) {
    frame = caller;
  }
  return name_of(frame).starts_with("apply") &&
         py::str(frame.attr("f_globals")["__name__"]).equal(py::str("torch.autograd.function"));
}

int raise_again(void* error) {
  std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
  return -1;
}

}  // namespace

void call_without_unwinding(const char* what, const std::function<void()>& call) {
  // Handlers that are already due run first, so that their exceptions cannot cut `call` short.
  std::unique_ptr<py::error_already_set> raised;
  if (is_main_thread() && Py_MakePendingCalls() != 0) {
    raised = std::make_unique<py::error_already_set>();
  }
  try {
    call();
  } catch (py::error_already_set& error) {
    if (is_main_thread() && !raised) {
      raised = std::make_unique<py::error_already_set>(error);
    } else {
      error.discard_as_unraisable(what);
    }
  }
  if (!raised) return;
  if (raised->matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // which ends even a wait that is not overdue
  } else {
    Py_AddPendingCall(raise_again, raised.release());
  }
}

void check_signals(bool is_overdue) {
  if (is_main_thread()) {
    const py::gil_scoped_acquire gil;
    const bool has_ctrl_c = PyOS_InterruptOccurred() != 0;
    if (has_ctrl_c) PyErr_SetInterrupt();  // asking has cleared it
    if ((has_ctrl_c || is_overdue) && Py_MakePendingCalls() != 0) throw py::error_already_set();
  } else if (InterruptCounter::interrupts > 0 && task::id() != task::kNone) {
    const py::gil_scoped_acquire gil;
    if (!is_interrupted()) return;
    InterruptCounter::has_ended_wait = true;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

void bind_engine(py::module_& module) {
  set_python_probes({has_python_hooks, is_called_from_function});
  module.def("around_backward", [](const py::object& engine) {
    return py::cpp_function([engine](const py::args& args, const py::kwargs& kwargs) {
      return run_backward(engine, args, kwargs);
    });
  });
}

}  // namespace instep
