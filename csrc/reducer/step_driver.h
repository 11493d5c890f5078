#pragma once

#include "reducer/step.h"

namespace instep {

// A step as the Reducer sees it. Not thread safe.
class StepDriver final : public Step {
 public:
  // `begin_header` is this rank's. A shadowing rank already has all ranks' `begin_headers`.
  StepDriver(StepContext& step_context, Header begin_header, Headers begin_headers = {});

  // The user's code may read or edit `.grad` before the step ends.
  void set_watched() { is_watched_ = true; }
  bool has_all_gradients() const;
  void before_gradient(size_t param);
  // `may_leave` says that the gradient may be exchanged before backward ends.
  void after_gradient(size_t param, bool may_leave);
  // The part of `open` that does not wait. It may be called on its own first.
  void end_backward();

  // These three end a step, in this order, inside Communicator::run.
  //
  // Waits for all ranks to have begun. Returns false if this rank's tentative step is withdrawn.
  bool open();
  // Waits for all ranks' backwards to have ended, and starts all that is left to send.
  void launch();
  // Leaves the averaged gradients in place.
  void finish();
  // In their place, if backward raised here. Completes the buckets that any rank has started, so
  // that the ranks' gradients still add up to what they did.
  void fail();
  // After a fatal error: makes sure that no gradient is written again.
  void abandon();

 private:
  void take_back_gradients();
  void separate_gradients();
  void rejoin_gradients();
  void make_up_for_joined_ranks();
  void close(bool failed);
  void start_the_rest();
  void complete();
  void send_buffers();

  // Gradients that share memory, by parameter. Autograd may add to one through another, so they
  // wait for the end of backward. Copies are then averaged in their place, and this holds the
  // originals.
  std::map<size_t, at::Tensor> overlapping_;
  bool has_taken_back_ = false;
};

}  // namespace instep
