// On an accelerator the engine runs hooks and callbacks on its device threads, and tells them
// neither whether their task is nested in another nor, in time, that it has failed. The thread that
// called the engine knows both, so the bindings put a BackwardCall around each call from Python.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <condition_variable>

#include "autograd/engine.h"

namespace instep {

// One call of backward() or autograd.grad(). Thread safe.
class BackwardCall final : public c10::DebugInfoBase,
                           public std::enable_shared_from_this<BackwardCall> {
 public:
  using Listeners = std::vector<std::shared_ptr<BackwardListener>>;

  // Runs `engine` as this call. Whether it returns or throws, `end` must follow on the same thread.
  void run(const std::function<void()>& engine);
  // Ends the call for the listeners that were handed to it. A nested call passes them to the
  // enclosing backward. For any other, the backward has failed; `at_once` goes to
  // on_backward_failure.
  void end(bool at_once);
  // After a call that returned, marks the tensors that `results` lists, if request_marks asked.
  void mark_results(const std::function<Tensors()>& results);

  // The call that started the calling thread's task, on whichever thread. Null if there is none.
  static std::shared_ptr<BackwardCall> current();
  bool is_nested() const { return is_nested_; }

  // From `expect_listeners` until `take_over`, `end` waits, since the task may still be running.
  void expect_listeners();
  void take_over(Listeners listeners);
  // Asks for mark_output on the gradients that autograd.grad will return.
  void request_marks(std::weak_ptr<BackwardListener> listener);

 private:
  const bool is_nested_ = task::is_in_function();

  std::mutex mutex_;  // guards all below
  std::condition_variable taken_over_;
  int expected_ = 0;
  bool has_ended_ = false;
  Listeners listeners_;
  std::vector<std::weak_ptr<BackwardListener>> markers_;
};

}  // namespace instep
