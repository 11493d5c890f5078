#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/clock.h"
#include "base/logger.h"
#include "monitor/status.h"
#include "transport/peer_channel.h"

namespace instep {

// What the monitor needs from the program that it runs in.
class Interpreter {
 public:
  virtual ~Interpreter() = default;
  // Called from any thread. Must not throw.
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
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> rounds = 0;
  std::atomic<uint64_t> awaited = 0;
  std::atomic<uint64_t> thread = 0;
  std::atomic<uint64_t> collectives = 0;
  std::atomic<bool> polls_liveness = false;
};

// One per process group. Its thread sleeps until another rank asks for this one's progress or sends
// a notice, so it costs a healthy step nothing and does not depend on the store. Thread safe.
class PeerMonitor {
 public:
  PeerMonitor(int rank, std::vector<ProcessInfo> processes, std::unique_ptr<PeerChannel> channel,
              std::shared_ptr<Interpreter> interpreter);
  PeerMonitor(const PeerMonitor&) = delete;
  PeerMonitor& operator=(const PeerMonitor&) = delete;
  ~PeerMonitor();

  int size() const;
  Interpreter& interpreter() const;

  // Registers the group's next wrapper.
  std::pair<WrapperId, std::shared_ptr<LiveProgress>> register_wrapper(const Log& log);
  // Tells the other ranks that this one is done with `wrapper`, and waits briefly for the news to
  // arrive, since the process may be about to end. Does nothing the second time.
  void leave(WrapperId wrapper, const std::string& how);
  // The same for all wrappers, present and future; then stops the thread.
  void close(const std::string& how, bool crashed);

  // With NCCL, a rank whose peer dies is left waiting for its device, outside instep, until NCCL's
  // watchdog ends it. So a second thread looks for lost ranks whenever a wrapper with
  // `polls_liveness` has not stepped for a second, and logs what it finds.
  void poll_liveness();

  // Asks every rank for its progress, without waiting for the answers.
  void ask(WrapperId wrapper);
  // What is known now. Answers to questions from before `since` are left out, and a rank whose last
  // answer came before `heard_after` is silent.
  GroupStatus group_status(WrapperId wrapper, Seconds since, Seconds heard_after);

  // The first diagnosis that any rank announces is the one that all report.
  void announce(WrapperId wrapper, const Diagnosis& diagnosis);
  std::optional<Diagnosis> diagnosis(WrapperId wrapper);

 private:
  class Impl;

  // Shared with the thread, which a garbage collection can make the one that destroys the
  // PeerMonitor.
  const std::shared_ptr<Impl> impl_;
  std::thread thread_;
  std::once_flag poller_started_;
  std::thread poller_;
};

}  // namespace instep
