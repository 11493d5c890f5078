#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/clock.h"
#include "base/logger.h"
#include "monitor/status.h"
#include "transport/peer_channel.h"

namespace instep {

// What the watch needs from the program that it runs in.
class Interpreter {
 public:
  virtual ~Interpreter() = default;
  // Called from any thread. Must not throw.
  virtual Whereabouts locate(uint64_t thread) = 0;
  // Throws if the user has asked to stop. Handlers of other signals than Ctrl-C wait for the end of
  // the exchange, as under torch, unless `is_overdue`.
  virtual void check_interrupt(bool is_overdue) = 0;
};

// A Standing as it changes. The wrapper's threads write it and the watcher's reads it; each field
// stands alone, so nothing needs ordering.
struct Station {
  explicit Station(Log wrappers_log) : log(std::move(wrappers_log)) {}

  const Log log;
  std::atomic<Place> place = Place::kOutside;
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> rounds = 0;
  std::atomic<uint64_t> awaited = 0;
  std::atomic<uint64_t> thread = 0;
  std::atomic<uint64_t> collectives = 0;
  std::atomic<bool> is_patrolled = false;
};

// One per process group. Its thread sleeps until another rank asks where this one stands, or sends
// news, so it costs a healthy step nothing and does not depend on the store. Thread safe.
class Watcher {
 public:
  Watcher(int rank, std::vector<Member> members, std::unique_ptr<Courier> courier,
          std::shared_ptr<Interpreter> interpreter);
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher();

  int size() const;
  Interpreter& interpreter() const;

  // Registers the group's next wrapper.
  std::pair<WrapperId, std::shared_ptr<Station>> enrol(const Log& log);
  // Tells the other ranks that this one is done with `wrapper`, and waits briefly for the news to
  // arrive, since the process may be about to end. Does nothing the second time.
  void leave(WrapperId wrapper, const std::string& how);
  // The same for all wrappers, present and future; then stops the thread.
  void close(const std::string& how, bool crashed);

  // With NCCL, a rank whose peer dies is left waiting for its device, outside instep, until NCCL's
  // watchdog ends it. So a second thread looks for lost ranks whenever a station that
  // `is_patrolled` has not stepped for a second, and logs what it finds.
  void patrol();

  // Asks every rank where it stands, without waiting for the answers.
  void ask(WrapperId wrapper);
  // What is known now. Answers to questions from before `since` are left out, and a rank whose last
  // answer came before `heard_after` is silent.
  Evidence evidence(WrapperId wrapper, Seconds since, Seconds heard_after);

  // The first verdict that any rank announces is the one that all report.
  void announce(WrapperId wrapper, const Verdict& verdict);
  std::optional<Verdict> verdict(WrapperId wrapper);

 private:
  class Office;

  // Shared with the thread, which a garbage collection can make the one that destroys the Watcher.
  const std::shared_ptr<Office> office_;
  std::thread thread_;
  std::once_flag patrol_started_;
  std::thread patrol_;
};

}  // namespace instep
