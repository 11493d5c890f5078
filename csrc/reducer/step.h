// One synchronising backward, from its first gradient to the averaged result. It has two rounds:
//
//   Begin      Posted when backward starts, and polled. Once all ranks' headers agree, full
//              buckets start in the plan's order. Nothing waits for a peer, unless the order is at
//              stake (see CollectiveOrderGuard).
//   End        Posted when the outermost backward ends. It says how many buckets this rank
//              started, and sums up the state of its gradients. All ranks catch up with the
//              furthest, then average whatever else is dirty on any of them.
//
// A rank must never wait for End while a peer may be waiting for one of its buckets. The
// BucketReduction knows which buckets those are, and so runs that round.
#pragma once

#include <map>
#include <set>

#include "reducer/agreement.h"
#include "reducer/earlier_means.h"
#include "reducer/gradient_averager.h"
#include "reducer/interfaces.h"
#include "reducer/order_guard.h"
#include "reducer/pending_buffers.h"
#include "reducer/stats.h"

namespace instep {

struct ReducerOptions {
  std::vector<size_t> bucket_limits;  // see assign_by_size
  bool rebuilds_once = false;         // the plan, after the first step
  std::optional<at::ScalarType> wire_dtype;
  bool has_lazy_buckets = false;    // flat buckets are freed after each step
  bool finalizes_manually = false;  // a step waits for Reducer::finalize after its backward
  bool has_step_callbacks = false;  // see Wrapper
  bool is_strict = true;            // replicas that stay apart are an error, and not a warning
  // For the observers. They must be the same on all ranks.
  bool checks_drift = true;
  bool checks_finite = true;
};

// What lasts from one step to the next.
struct StepContext {
  StepContext(const Log& log, std::function<void()> replan,
              std::function<std::optional<CollectiveCounts>()> count)
      : planner(shared, log),
        agreement(replica, shared, planner, std::move(replan)),
        order_guard(shared.hold, std::move(count)) {}

  ReducerOptions options;
  std::shared_ptr<Communicator> comm;
  Replica replica;
  SharedState shared;
  Planner planner;
  Agreement agreement;
  CollectiveOrderGuard order_guard;
  PendingBuffers buffers;
  EarlierMeans earlier_means;
  std::unique_ptr<BucketReduction> reduction;
  std::vector<std::shared_ptr<StepObserver>> observers;
  StepRecord record;  // of the step to come, or in progress
};

// What is true of one parameter's gradient at the end of backward. Ranks combine theirs with "or".
enum GradientState : uint8_t {
  kDirty = 1,     // it holds local contributions that have not been averaged
  kDense = 2,     // a rank that counts has a dense one
  kSparse = 4,    // a rank that counts has a sparse one
  kLateGrad = 8,  // more arrived after its bucket had left
};

// Not thread safe.
class Step {
 public:
  // `begin_header` is this rank's. A shadowing rank already has all ranks' `begin_headers`.
  Step(StepContext& step_context, Header begin_header, Headers begin_headers = {});
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // For the Reducer.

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

  // For reductions and observers.

  StepContext& context() const { return context_; }
  Communicator& comm() const { return *context_.comm; }
  std::vector<Param>& params() const { return context_.replica.params(); }
  const Plan& plan() const { return context_.planner.plan(); }
  const Header& begin_header() const { return begin_header_; }
  c10::Device device_of(size_t bucket) const;
  // Whether the bucket's collectives could pair with the user's.
  bool is_shared(size_t bucket) const;
  // Whether a copy of each gradient should be averaged, and replace it only at the end.
  bool wants_snapshots() const;
  const std::set<size_t>& without_gradient() const { return without_gradient_; }
  size_t started() const { return started_; }  // buckets
  // Whether the next bucket is full, and waits at most for the peers' headers.
  bool next_may_start() const;
  // Before the next bucket starts in mid-backward: waits for those headers, or for earlier buckets.
  void catch_up(Waiter& waiter);

  // Once all ranks have begun.
  const Headers& begin_headers() const { return begin_headers_; }
  Hold hold() const { return hold_; }
  GradientAverager& averager() { return *averager_; }  // NOLINT(*-optional-access)
  double share() { return averager().weights().of(comm().rank()); }
  void start_next_bucket() { start_bucket(plan().buckets[started_].members); }
  // The host waits for all that the averager has started.
  void drain(Waiter& waiter);

  // The End round. This rank will have started at least `owed` buckets before it collects.
  void post_end(size_t owed, bool failed);
  void collect_end();
  // After it, throws DesyncError if a bucket may have paired with one of the user's collectives.
  void check_order();
  const Headers& end_headers() const { return end_headers_; }
  // GradientStates by parameter: this rank's after `post_end`, and all ranks' after `collect_end`.
  std::vector<uint8_t>& states() { return states_; }
  bool has_state(size_t param, uint8_t all_of) const { return (states_[param] & all_of) == all_of; }
  bool has_gradient(size_t param) const;

 private:
  enum class Phase : uint8_t {
    kHeld,        // Begin has not been posted
    kPosted,      // Begin has been posted
    kWithdrawn,   // see has_withdrawals
    kMismatched,  // the headers differ, and Agreement has yet to settle it
    kRunning,     // agreed; buckets may start
  };

  void post_begin();
  void collect_begin(Waiter& waiter);
  void run();
  void wait_for_producers() const;
  void pump();
  void publish_shared_bucket();
  void start_bucket(std::span<const size_t> members);
  void take_back_gradients();
  void separate_gradients();
  void rejoin_gradients();
  void make_up_for_joined_ranks();
  void note_states();
  void close(bool failed);
  void start_the_rest();
  void complete();
  void send_buffers();

  StepContext& context_;
  Header begin_header_;

  Phase phase_ = Phase::kHeld;
  Headers begin_headers_;
  Headers end_headers_;
  Hold hold_ = Hold::kNone;                   // this rank's, and from kRunning on the agreed one
  StreamSet producers_;                       // of gradients
  std::optional<GradientAverager> averager_;  // from kRunning on
  size_t started_ = 0;
  size_t started_full_ = 0;  // the first buckets, which started because they were full
  // A gradient that arrives after its bucket has left must not be added to memory in flight. During
  // backward this holds the gradients in flight, so that autograd starts afresh; after it, the late
  // parts, which are averaged on their own.
  std::map<size_t, at::Tensor> late_grads_;
  // Gradients that share memory, by parameter. Autograd may add to one through another, so they
  // wait for the end of backward. Copies are then averaged in their place, and this holds the
  // originals.
  std::map<size_t, at::Tensor> overlapping_;
  std::set<size_t> without_gradient_;  // parameters that filled their buckets all the same
  bool is_watched_ = false;
  bool has_taken_back_ = false;
  bool has_shared_buckets_ = false;
  uint16_t order_flags_ = 0;  // for the End header
  std::vector<uint8_t> states_;
};

}  // namespace instep
