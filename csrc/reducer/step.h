// One synchronising backward, from its first gradient to the averaged result. It has three rounds:
//
//   Begin      Posted when backward starts, and polled. Once all ranks' headers agree, full
//              buckets start in the plan's order. Nothing waits for a peer, unless the order is at
//              stake (see CollectiveOrderGuard).
//   End        Posted when the outermost backward ends. It says how many buckets this rank
//              started, and sums up the state of its gradients. All ranks catch up with the
//              furthest, then average whatever else is dirty on any of them.
//   NonFinite  Says whose gradients were not finite, unless End could.
//
// A rank must never wait for End while a peer may be waiting for one of its buckets. Under
// reduce-scatter a peer waits so that it can free gradients (see Backpressure). On a shared backend
// it may wait at any time: a kernel's first launch is enough to make a host wait for its whole
// device. In both cases only the plan's early buckets start during backward, and every rank sends
// all of them, used or not, before it waits for End.
#pragma once

#include <map>

#include "checks/health.h"
#include "reducer/agreement.h"
#include "reducer/order_guard.h"
#include "reducer/pending_buffers.h"
#include "reducer/planner.h"
#include "reducer/stats.h"
#include "reductions/backpressure.h"
#include "reductions/bucket_reduction.h"
#include "transport/device/streams.h"

namespace instep {

// What a step works with. All of it outlives the step.
struct StepContext {
  Replica& replica;
  Planner& planner;
  Agreement& agreement;
  BucketReduction& reduction;
  DriftCheck& drift;
  RateLimit& non_finite_limit;
  CollectiveOrderGuard& order_guard;
  Backpressure& backpressure;
  PendingBuffers& buffers;
  StepRecord& record;
  std::optional<at::ScalarType> wire_dtype;
};

// Another rank's backward raised. The step was closed in good order, so the next one can run.
struct FailedStepError : DesyncError {
  using DesyncError::DesyncError;
};

// Not thread safe.
class Step {
 public:
  // `begin_header` is this rank's, of kind kBegin or kShadow. With no `comm`, nothing is posted or
  // started before `open`.
  Step(StepContext step_context, Header begin_header, Communicator* comm);
  // For a shadowing rank, which already has all ranks' Begin headers.
  Step(StepContext step_context, Communicator& comm, Headers begin_headers);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // The user's code may read or edit `.grad` before the step ends. From now on a copy of each
  // gradient is averaged, and replaces it only then.
  void use_snapshots() { uses_snapshots_ = context_.reduction.sends_snapshots(); }
  bool has_all_gradients() const;
  bool is_tentative() const { return begin_header_.has(Header::kTentative); }

  void before_gradient(size_t param);
  // `may_leave` says that the gradient may be exchanged before backward ends.
  void after_gradient(size_t param, bool may_leave);

  // These three end a step, in this order. After MismatchError or FailedStepError from `open` or
  // `launch`, the communicator is still usable. After any other exception, call `abandon`.
  //
  // Waits for all ranks to have begun. Returns false if this rank's tentative step is withdrawn.
  bool open(Communicator& comm);
  // Waits for all ranks' backwards to have ended, and starts all that is left to send.
  void launch();
  // Leaves the averaged gradients in place.
  void finish();
  // The part of `open` that does not wait. It may be called on its own first.
  void end_backward();
  // Backward raised here. Completes the buckets that any rank has started, so that the ranks'
  // gradients still add up to what they did.
  void fail(Communicator& comm);
  // Makes sure that no gradient is written again, without the other ranks' help.
  void abandon();

  // After `finish`.
  const States& states() const { return states_; }
  double share() const { return averager_->weights().of(comm_->rank()); }

 private:
  enum class Phase : uint8_t {
    kHeld,        // Begin has not been posted
    kPosted,      // Begin has been posted
    kMismatched,  // the headers differ, and Agreement has yet to settle it
    kRunning,     // agreed; buckets may start
  };

  const Plan& plan() const { return context_.planner.plan(); }
  bool is_shared(size_t bucket) const;
  bool is_on_accelerator(size_t bucket) const;
  Hold agreed_hold() const;
  bool next_is_full();
  bool next_may_start();
  void collect_begin_headers(Waiter& waiter);
  void wait_for_producers() const;
  void drain(Waiter& waiter);
  void make_room();
  void pump();
  void check_order(const Headers& end_headers);
  void run();
  void start_bucket(std::span<const size_t> members);
  void take_back_gradients();
  void take_snapshot(const Param& param) const;
  void put_back_snapshots();
  void drop_own_contribution();
  void note_states();
  Headers close(bool failed);
  size_t buckets_owed() const;
  void send_owed_buckets(size_t end, bool failed);
  void run_remaining_hooks();
  void restore_unused();
  void start_the_rest();
  void check_values(Headers end_headers, bool has_started_more);
  void complete();
  void send_buffers();

  const StepContext context_;
  const Header begin_header_;

  Phase phase_ = Phase::kHeld;
  Communicator* comm_ = nullptr;
  Headers begin_headers_;
  Headers end_headers_;
  Hold hold_;            // this rank's, and from kRunning on the one that all agreed
  StreamSet producers_;  // of gradients
  std::optional<GradientAverager> averager_;  // from kRunning on
  size_t started_ = 0;                        // buckets
  // A gradient that arrives after its bucket has left must not be added to memory in flight. During
  // backward this holds the gradients in flight, so that autograd starts afresh; after it, the late
  // parts, which are averaged on their own.
  std::map<size_t, at::Tensor> late_grads_;
  // What `.grad` was, for the parameters that were sent in case another rank had used them.
  std::map<size_t, at::Tensor> maybe_unused_;
  bool uses_snapshots_ = false;
  bool has_taken_back_ = false;
  bool is_interleaved_ = false;
  States states_;
};

}  // namespace instep
