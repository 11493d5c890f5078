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

#include "reducer/end_round.h"
#include "reducer/gradient_averager.h"

namespace instep {

// A step as reductions and observers see it: its headers and its buckets. StepDriver takes it from
// its beginning to its end. Not thread safe.
class Step {
 public:
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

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

  // Posts this rank's End header. It will have started at least `owed` buckets before it collects.
  void post_end(size_t owed, bool failed);
  EndRound& end_round() { return end_round_; }

 protected:
  enum class Phase : uint8_t {
    kHeld,        // Begin has not been posted
    kPosted,      // Begin has been posted
    kWithdrawn,   // see has_withdrawals
    kMismatched,  // the headers differ, and Agreement has yet to settle it
    kRunning,     // agreed; buckets may start
  };

  Step(StepContext& step_context, Header begin_header, Headers begin_headers);
  ~Step();

  void post_begin();
  void collect_begin(Waiter& waiter);
  void run();
  void wait_for_producers() const;
  // Starts the buckets that may start now.
  void pump();
  void start_bucket(std::span<const size_t> members);

  StepContext& context_;
  Header begin_header_;
  Phase phase_ = Phase::kHeld;
  Headers begin_headers_;
  StreamSet producers_;  // of gradients
  // A gradient that arrives after its bucket has left must not be added to memory in flight. During
  // backward this holds the gradients in flight, so that autograd starts afresh; after it, the late
  // parts, which are averaged on their own.
  std::map<size_t, at::Tensor> late_grads_;
  std::set<size_t> without_gradient_;  // parameters that filled their buckets all the same
  bool is_watched_ = false;
  bool has_shared_buckets_ = false;
  uint16_t order_flags_ = 0;  // for the End header

 private:
  void publish_shared_bucket();
  std::vector<uint8_t> own_states();

  Hold hold_ = Hold::kNone;                   // this rank's, and from kRunning on the agreed one
  std::optional<GradientAverager> averager_;  // from kRunning on
  size_t started_ = 0;
  size_t started_full_ = 0;  // the first buckets, which started because they were full
  EndRound end_round_{context_};
};

}  // namespace instep
