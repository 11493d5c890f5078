// Everything that touches the autograd engine's internals, which differ between torch releases.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace instep {

// Receives the events of a backward. Calls come on the engine's threads, without the GIL.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;

  // The engine has reached a tensor given to `mark_output`.
  virtual void on_output() = 0;
  // Called before and after `incoming` is accumulated into a hooked parameter's gradient.
  // `incoming` is undefined if a backward function returned None, perhaps having added to the
  // gradient itself. `shared_by_wrappers` says that another listener has hooks on the parameter.
  virtual void before_gradient(size_t param, const at::Tensor& incoming) = 0;
  virtual void after_gradient(size_t param, const at::Tensor& incoming,
                              bool shared_by_wrappers) = 0;

  // After `call_at_end`, exactly one of these two. `at_once` asks not to wait for other ranks.
  virtual void on_backward_end() = 0;
  virtual void on_backward_failure(bool at_once) noexcept = 0;

  // Listeners that end together are called in this order, which is the same on every rank.
  virtual uint64_t serial() const = 0;
};

// Hooks on one parameter's gradient accumulator, for as long as this lives.
class GradHook {
 public:
  GradHook(const at::Tensor& param, size_t index, const std::weak_ptr<BackwardListener>& listener);
  GradHook(const GradHook&) = delete;
  GradHook& operator=(const GradHook&) = delete;
  ~GradHook();

  // Casting or moving a parameter gives it a new accumulator, on which the old hooks never run.
  bool is_current(const at::Tensor& param) const;
  // Changes the index that the listener is given. Not during backward.
  void renumber(size_t index);
  bool has_python_hooks() const;

 private:
  struct Hooks;
  std::unique_ptr<Hooks> hooks_;
};

// `output` requires grad. A mark on a computed tensor lasts as long as its graph. A leaf outlives
// its graphs, so its mark lasts only while the returned token is held.
std::shared_ptr<void> mark_output(const at::Tensor& output,
                                  const std::weak_ptr<BackwardListener>& listener);

// The autograd nodes that one thread made between two moments.
struct NodeRange {
  uint64_t thread = 0;
  uint64_t first = 0;
  uint64_t end = 0;

  static NodeRange starting_now();
  // Empty if called on another thread than the one that started it.
  NodeRange ending_now() const;
};

// The graph task that the calling thread is running: one call of backward() or autograd.grad().
namespace task {

inline constexpr int kNone = -1;

int id();
// Whether the calling thread is inside a node's backward function, as a reentrant checkpoint is
// when it starts a nested task. False inside a hook, whose backward counts as a separate one.
bool is_in_function();
// Whether it accumulates into every leaf it reaches: a backward() without `inputs=`.
bool accumulates_everywhere();
// Whether it is one of torch.distributed.autograd's.
bool is_distributed();
bool passes_through(std::span<const NodeRange> ranges);
// Whether its graph holds a reentrant checkpoint, and so may reach a parameter more than once.
bool may_reenter();
// Which kinds of the user's Python code the task's graph holds.
struct PythonCode {
  bool hooks = false;
  bool functions = false;
};
PythonCode find_python_code();
// What decides the order in which the task reaches the listeners' hooks.
struct GraphDigest {
  uint64_t graph = 0;     // comparable only within a process
  uint64_t hooks = 0;     // of where in it hooks are; comparable between ranks
  uint64_t turns = 0;     // of the order in which listeners take turns; comparable between ranks
  bool is_joint = false;  // whether there are several listeners
};
// Nothing if the graph does not decide it: nodes of several devices run on several threads.
std::optional<GraphDigest> digest_graph();
// Runs `callback` when this task ends, unless it fails.
void then(std::function<void()> callback);

}  // namespace task

// Calls `listener` when the outermost backward that this thread is in has ended or failed.
void call_at_end(std::shared_ptr<BackwardListener> listener);
// Moves those calls, for the current task, behind the callbacks that have been queued so far.
void postpone_end();

// Questions that only the bindings can answer. The caller need not hold the GIL.
struct PythonProbes {
  bool (*has_hooks)(torch::autograd::Node& node);
  // Whether the engine's latest call on this thread came from an autograd.Function's backward.
  bool (*is_called_from_function)();
};
void set_python_probes(PythonProbes probes);

// The engine turns any C++ exception from the end of a backward into a plain RuntimeError. The
// bindings install a function that rethrows it in a form that passes through with its type. The
// distributed engine keeps only the text of any exception.
using Translator = void (*)(const std::exception_ptr&);
void set_translator(Translator translator);
[[noreturn]] void throw_through_engine(const std::exception_ptr& error);

// Makes `outputs` the results of a function of `inputs` whose derivative is `backward`. Inputs may
// be undefined.
using Tensors = std::vector<at::Tensor>;
void attach_backward(const Tensors& inputs, const Tensors& outputs,
                     std::function<Tensors(Tensors)> backward);

}  // namespace instep
