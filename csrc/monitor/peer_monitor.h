#pragma once

#include <atomic>
#include <mutex>

#include "base/clock.h"
#include "base/logger.h"
#include "monitor/status.h"
#include "transport/peer_channel.h"

namespace instep {

// What the monitor needs from the program that it runs in.
class Interpreter {
 public:
  virtual ~Interpreter() = default;
  // Called from any thread. Must not throw. The main thread stands in for one that is unknown.
  virtual StackInfo sample_stack(uint64_t thread) = 0;
  // Throws if the user has asked to stop. Handlers of other signals than Ctrl-C wait for the end of
  // the exchange, as under torch, unless `is_overdue`.
  virtual void check_interrupt(bool is_overdue) = 0;
};

// A Progress as it changes. The wrapper's threads write it and the monitor's thread reads it. The
// fields are independent, so nothing needs ordering.
struct LiveProgress {
  explicit LiveProgress(Log wrappers_log) : log(std::move(wrappers_log)) {}

  const Log log;
  std::atomic<Activity> activity = Activity::kOutside;
  std::atomic<Holder> holder = Holder::kWrapper;
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> rounds = 0;
  std::atomic<uint64_t> awaited = 0;
  std::atomic<uint64_t> thread = 0;
  std::atomic<uint64_t> collectives = 0;
  std::atomic<uint64_t> watchdog_calls = 0;
  std::atomic<bool> polls_liveness = false;

  SharedBuckets buckets() const {
    const std::scoped_lock lock(mutex_);
    return buckets_;
  }
  void set_buckets(SharedBuckets buckets) {
    const std::scoped_lock lock(mutex_);
    buckets_ = buckets;
  }

 private:
  mutable std::mutex mutex_;
  SharedBuckets buckets_;
};

// Marks an exchange. The PeerMonitor then leaves a diagnosis for the exchange's wait to raise, and
// does not log it as well.
class InExchange {
 public:
  explicit InExchange(LiveProgress& progress)
      : progress_(progress), before_(progress.activity.exchange(Activity::kExchange)) {}
  InExchange(const InExchange&) = delete;
  InExchange& operator=(const InExchange&) = delete;
  ~InExchange() { progress_.activity = before_; }

 private:
  LiveProgress& progress_;
  const Activity before_;
};

// A channel to some of the group's ranks.
struct PeerLinks {
  std::unique_ptr<PeerChannel> channel;
  std::vector<int> ranks;  // in the group, by the channel's own ranks
};

// One per process group. Its threads sleep until another rank asks for this one's progress or sends
// a notice, so it costs a healthy step nothing and does not depend on the store. Thread safe.
//
// A rank asks, answers and takes leave of only those that it is linked to. In a large group these
// are few, but the links connect all ranks. So if some ranks wait and others are late, one that
// waits is linked to one that is late. Its diagnosis is passed on from link to link.
class PeerMonitor {
 public:
  static std::shared_ptr<PeerMonitor> start(int rank, std::vector<ProcessInfo> processes,
                                            std::vector<PeerLinks> links,
                                            std::shared_ptr<Interpreter> interpreter);
  virtual ~PeerMonitor() = default;

  virtual int linked_ranks() const = 0;
  virtual Interpreter& interpreter() const = 0;

  // Registers the group's next wrapper.
  virtual std::pair<WrapperId, std::shared_ptr<LiveProgress>> register_wrapper(const Log& log) = 0;
  // Tells the linked ranks that this one is done with `wrapper`, and waits briefly for the news to
  // arrive, since the process may be about to end. Does nothing the second time.
  virtual void leave(WrapperId wrapper, const std::string& how, bool crashed) = 0;
  // The same for all wrappers, present and future; then stops the threads. Dropping it does so too.
  virtual void close(const std::string& how, bool crashed) = 0;

  // With NCCL, a rank whose peer dies may be left where no Watchdog runs: waiting for its device,
  // or inside a call that has yet to connect to that peer. So one more thread looks for lost ranks
  // whenever a wrapper with `polls_liveness` has for a second neither stepped nor called its
  // Watchdog, and logs what it finds.
  virtual void poll_liveness() = 0;

  // Asks every linked rank for its progress, without waiting for the answers.
  virtual void ask(WrapperId wrapper) = 0;
  // What is known now. Answers to questions from before `since` are left out, and a rank whose last
  // answer came before `heard_after` is silent.
  virtual GroupStatus group_status(WrapperId wrapper, Seconds since, Seconds heard_after) = 0;

  // The first diagnosis that any rank announces is the one that all report. The caller raises or
  // logs it. Returns false if this rank has already done so.
  virtual bool announce(WrapperId wrapper, const Diagnosis& diagnosis) = 0;
  virtual std::optional<Diagnosis> diagnosis(WrapperId wrapper) = 0;

  // For watching the user's own collectives.
  //
  // Whether a wrapper is in an exchange, whose watchdog explains a wait, or has had a diagnosis.
  virtual bool has_own_explanation() = 0;
  // The thread that last called the oldest wrapper, or 0.
  virtual uint64_t training_thread() = 0;
};

}  // namespace instep
