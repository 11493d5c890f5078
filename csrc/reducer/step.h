// One synchronising backward, from its first gradient to the averaged result.
//
//   Begin   Posted when backward starts, and polled. Once all ranks' headers agree, full buckets
//           start in the plan's order. Nothing waits for a peer, unless the order is at stake
//           (see Interleaving).
//   End     Posted when the outermost backward ends. It says how many buckets this rank started,
//           and sums up the state of its gradients. All ranks catch up with the furthest, then
//           average whatever else is fresh on any of them.
//   Read    Says whose gradients were not finite, unless End could.
//
// A rank must never wait for End while a peer may be waiting for one of its buckets. That peer
// waits when gradients go to their owners, until they are freed (see Backlog). On a shared backend
// it may wait at any time: a kernel's first launch is enough to make a host wait for its whole
// device. In both cases only the plan's timely buckets start during backward, and every rank sends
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
struct Workshop {
  Replica& replica;
  Planner& planner;
  Agreement& agreement;
  Destination& destination;
  DriftCheck& drift;
  RateLimit& non_finite;
  Interleaving& interleaving;
  Backlog& backlog;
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
  // `opening` is this rank's Begin or Follow header. With no `channel`, nothing is posted or
  // started before `finish`.
  Step(Workshop workshop, Header opening, Channel* channel);
  // For a rank that follows, and already has all ranks' openings.
  Step(Workshop workshop, Channel& channel, Headers openings);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // The user's code may read or edit `.grad` before the step ends. From now on a copy of each
  // gradient is averaged, and replaces it only then.
  void use_snapshots() { uses_snapshots_ = shop_.destination.sends_snapshots(); }
  bool has_all_gradients() const;
  bool is_tentative() const { return opening_.has(Header::kTentative); }

  void before_gradient(size_t param);
  // `may_leave` says that the gradient may be exchanged before backward ends.
  void after_gradient(size_t param, bool may_leave);

  // These three end a step, in this order. `open` and `launch` throw MismatchError or
  // FailedStepError with the channel in good order; after any other exception, call `abandon`.
  //
  // Waits for all ranks to have begun. Returns false if this rank's tentative step is withdrawn.
  bool open(Channel& channel);
  // Waits for all ranks' backwards to have ended, and starts all that is left to send.
  void launch();
  // Leaves the averaged gradients in place.
  void finish();
  // What `open` does without waiting. It may come first.
  void end_backward();
  // Backward raised here. Completes the buckets that any rank has started, so that the ranks'
  // gradients still add up to what they did.
  void fail(Channel& channel);
  // Makes sure that no gradient is written again, without the other ranks' help.
  void abandon();

  // After `finish`.
  const States& states() const { return states_; }
  double share() const { return means_->shares().of(channel_->rank()); }

 private:
  enum class Phase : uint8_t {
    kHeld,      // Begin has not been posted
    kOpening,   // posted
    kDisputed,  // collected, and in need of settling
    kRunning,   // agreed; buckets may start
  };

  const Plan& plan() const { return shop_.planner.plan(); }
  bool is_shared(size_t bucket) const;
  bool is_on_accelerator(size_t bucket) const;
  Hold agreed_hold() const;
  bool next_is_full();
  bool next_may_start();
  void hear_openings(Waiter& waiter);
  void wait_for_producers() const;
  void drain(Waiter& waiter);
  void make_room();
  void pump();
  void check_order(const Headers& endings);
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
  void check_values(Headers endings, bool has_started_more);
  void complete();
  void send_buffers();

  const Workshop shop_;
  const Header opening_;

  Phase phase_ = Phase::kHeld;
  Channel* channel_ = nullptr;
  Headers openings_;
  Headers endings_;
  Hold hold_;                   // this rank's wish, and from kRunning on all ranks' together
  StreamSet producers_;         // of gradients
  std::optional<Means> means_;  // from kRunning on
  size_t started_ = 0;          // buckets
  // A gradient that arrives after its bucket has left must not be added to memory in flight. During
  // backward this holds the gradients in flight, so that autograd starts afresh; after it, the late
  // parts, which are averaged on their own.
  std::map<size_t, at::Tensor> aside_;
  // What `.grad` was, for the parameters that were sent in case another rank had used them.
  std::map<size_t, at::Tensor> maybe_unused_;
  bool uses_snapshots_ = false;
  bool has_taken_back_ = false;
  bool is_interleaved_ = false;
  States states_;
};

}  // namespace instep
