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

// The Waiter of one wrapper, or one backend: turns a long wait into an explanation. It throws
// PeerLostError or DesyncError, after logging it and telling the other ranks, or whatever the
// interpreter throws for an interrupt. For one thread at a time.
class Vigil final : public Waiter {
 public:
  Vigil(std::shared_ptr<Watcher> watcher, Deadlines deadlines, Log log);
  ~Vigil() override { leave("dropped the wrapper"); }

  WrapperId wrapper() const { return enrolment_.first; }
  Station& station() const { return *enrolment_.second; }

  void still_waiting(Seconds since) override;
  void failed(const std::string& what) override;

  // For a wait that will end by itself: throws only if a rank is gone, or another has given up.
  void check_presence(Seconds since);

  // While set, this rank is holding back an exception from its user: a certain deadlock ends the
  // wait at once, and the patience is the deadline.
  void set_hurried(bool hurried) { hurried_ = hurried; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  // Makes messages speak of collectives and not of steps. `describe` names the one in progress.
  void serve_collectives(std::function<std::string()> describe) { describe_ = std::move(describe); }
  // After a lost rank, `advise` ends the message with what this process can still do. Without it,
  // that is to save a checkpoint.
  void set_advice_on_saving(std::function<std::string()> advise) { advise_ = std::move(advise); }
  void check_interrupt(Seconds since) const;
  // See Watcher::patrol.
  void patrol() {
    if (!station().is_patrolled.exchange(true)) watcher_->patrol();
  }
  // See Watcher::leave.
  void leave(const std::string& how) { watcher_->leave(wrapper(), how); }

 private:
  struct Wait {
    Seconds since = -1;
    Seconds next_look = 0;
    Seconds next_question = 0;
    bool has_warned = false;
  };

  Evidence look(Seconds since, Seconds heard_after) const;
  void raise_if_announced();
  [[noreturn]] void raise(const Verdict& verdict);
  void judge(const Evidence& evidence, Seconds waited);

  const std::shared_ptr<Watcher> watcher_;
  const std::pair<WrapperId, std::shared_ptr<Station>> enrolment_;
  const Seconds patience_;
  const Seconds question_interval_;
  const Log log_;

  std::atomic<Seconds> timeout_;
  std::function<std::string()> describe_;
  std::function<std::string()> advise_;
  Wait wait_;
  bool hurried_ = false;
};

}  // namespace instep
