#pragma once

#include <functional>

#include "base/logger.h"
#include "monitor/peer_monitor.h"
#include "transport/waiter.h"

namespace instep {

inline constexpr const char* kCanStillSave =
    "This process can still save a checkpoint; then restart the job.";

struct Deadlines {
  Seconds patience;  // then one warning
  Seconds timeout;   // then an error
};

// The Waiter of one communicator: turns a long wait into an explanation. It throws
// PeerLostError or DesyncError, after logging it and telling the other ranks, or whatever the
// interpreter throws for an interrupt. For one thread at a time.
class Watchdog final : public Waiter {
 public:
  Watchdog(std::shared_ptr<PeerMonitor> monitor, Deadlines deadlines, Log log);
  ~Watchdog() override { leave("dropped the wrapper"); }

  WrapperId wrapper() const { return registration_.first; }
  Seconds patience() const { return patience_; }
  LiveProgress& progress() const { return *registration_.second; }

  void still_waiting(Seconds since) override;
  void failed(const std::string& what) override;

  // Throws the diagnosis that any rank has reached for this wrapper.
  void raise_if_announced();
  // For a wait that will end by itself: throws only if a rank is gone, or another has given up.
  void check_presence(Seconds since);

  // While set, this rank is delaying an exception from backward. A certain deadlock then ends the
  // wait at once, and any other wait ends when the patience runs out.
  void set_fail_fast(bool fail_fast) { fail_fast_ = fail_fast; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  // `describe` names the collective in progress, if messages should speak of those and not of
  // steps. After a lost rank, `advise` ends the message with what this process can still do.
  void set_wording(std::function<std::string()> describe, std::function<std::string()> advise) {
    describe_ = std::move(describe);
    advise_ = std::move(advise);
  }
  // For waits on a background thread. A rank whose own thread is free is in no deadlock.
  void set_blocked_query(std::function<bool()> is_blocked) { is_blocked_ = std::move(is_blocked); }
  void check_interrupt(Seconds since) const;
  // See PeerMonitor::poll_liveness.
  void poll_liveness() {
    if (!progress().polls_liveness.exchange(true)) monitor_->poll_liveness();
  }
  // See PeerMonitor::leave.
  void leave(const std::string& how) { monitor_->leave(wrapper(), how, /*crashed=*/false); }
  // From any thread. Makes the wait in progress, and all later ones, throw.
  void stop() { is_stopped_ = true; }
  bool is_stopped() const { return is_stopped_; }

 private:
  struct Wait {
    Seconds since = -1;
    Seconds next_look = 0;
    Seconds next_question = 0;
    bool has_warned = false;
  };

  GroupStatus look(Seconds since, Seconds heard_after) const;
  GroupStatus with_own_stack(GroupStatus status) const;
  [[noreturn]] void raise(const Diagnosis& diagnosis);
  void diagnose(const GroupStatus& status, Seconds waited);

  const std::shared_ptr<PeerMonitor> monitor_;
  const std::pair<WrapperId, std::shared_ptr<LiveProgress>> registration_;
  const Seconds patience_;
  const Seconds question_interval_;
  const Log log_;

  std::atomic<Seconds> timeout_;
  std::atomic<bool> is_stopped_ = false;
  std::function<std::string()> describe_;
  std::function<std::string()> advise_;
  std::function<bool()> is_blocked_ = [] { return true; };
  Wait wait_;
  bool fail_fast_ = false;
};

}  // namespace instep
