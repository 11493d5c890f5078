// The rules for holding Python objects from the core, and core objects from Python.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <memory>

#include "base/logger.h"
#include "transport/transport.h"

namespace instep {

struct HookBucket;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

using RangeTuples = std::vector<std::tuple<int, int64_t, int64_t>>;

inline std::vector<ShardRange> ranges_of(const RangeTuples& tuples) {
  std::vector<ShardRange> ranges;
  ranges.reserve(tuples.size());
  for (const auto& [owner, start, length] : tuples) ranges.push_back({owner, start, length});
  return ranges;
}

// Gives up one reference to a Python object.
void drop_from_any_thread(PyObject* object);

// A weak reference that any thread may drop. Apart from tensors, the core holds no Python object
// strongly: the garbage collector could not see a cycle through it.
class WeakObject {
 public:
  explicit WeakObject(py::handle object) : reference_(py::weakref(object).release()) {}
  WeakObject(const WeakObject&) = delete;
  WeakObject& operator=(const WeakObject&) = delete;
  ~WeakObject() { drop_from_any_thread(reference_.ptr()); }

  // None once the object is gone. Needs the GIL.
  py::object get() const { return reference_(); }
  // Throws Error once the object is gone. Needs the GIL.
  py::object require() const;

 private:
  const py::handle reference_;
};

// For objects whose destructor joins threads or waits for other ranks. It runs without the GIL,
// which those threads may want, and not at all in a forked child, which has none of them.
template <typename T>
std::shared_ptr<T> guarded(T* object) {
  return {object, [maker = getpid()](T* dropped) {
            if (getpid() != maker) return;
            std::optional<py::gil_scoped_release> release;
            if (PyGILState_Check() != 0) release.emplace();
            delete dropped;
          }};
}

// Hands events to `receiver._receive(kind, message, data)`.
class PythonLogger final : public Logger {
 public:
  explicit PythonLogger(py::handle receiver) : receiver_(receiver) {}

  void record(const Event& event) override;
  bool wants_steps() const override { return wants_steps_; }
  void set_wants_steps(bool wanted) { wants_steps_ = wanted; }

 private:
  const WeakObject receiver_;
  std::atomic<bool> wants_steps_ = false;
};
using LoggerHandle = std::shared_ptr<PythonLogger>;

// Each adds its part of the module.
void bind_errors_and_logger(py::module_& module);
void bind_functions(py::module_& module);
void bind_connection(py::module_& module);
void bind_reducer(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_walks(py::module_& module);
void bind_engine(py::module_& module);

// A real torch.distributed.GradBucket. Needs the GIL.
py::object make_grad_bucket(const HookBucket& bucket);

// Runs `call`, for a caller that must not unwind because the ranks would be out of step. Python
// runs signal handlers inside any Python code on the main thread, so what it raises there is raised
// again by the next Python code or overdue wait. Needs the GIL.
void call_without_unwinding(const char* what, const std::function<void()>& call);

// See Interpreter::check_interrupt.
void check_signals(bool is_overdue);

// The tensors that require grad in `object`, to a bounded depth, whatever holds them.
std::vector<at::Tensor> find_outputs(py::handle object);

}  // namespace instep
