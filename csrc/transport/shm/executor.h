#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "transport/shm/collective_op.h"

namespace instep {

// Decides which thread moves an Algorithm. With a core to spare, a worker does it while the caller
// goes on with backward. Without one, handing work over would only add context switches, so the
// caller makes whatever moves need no waiting. Either way the caller does the rest in `finish`.
// Ranks need not choose alike. For one calling thread at a time.
class Executor {
 public:
  Executor(std::unique_ptr<Algorithm> algorithm, bool use_worker);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Queues a collective. Nothing moves before the next `poll` or `finish`.
  void start(CollectiveOp collective) { started_.push_back(std::move(collective)); }
  // Never waits for a peer.
  void poll();
  // Completes every collective, and returns the algorithm's `take_non_finite`.
  std::optional<int64_t> finish(Waiter& waiter);
  // Once this returns, no queued memory is touched again.
  void abandon();

 private:
  void take_algorithm_back();
  void work();

  // The worker's while `lent_`, otherwise the caller's.
  const std::unique_ptr<Algorithm> algorithm_;
  std::vector<CollectiveOp> started_;

  std::mutex mutex_;  // guards the four below
  std::vector<CollectiveOp> inbox_;
  bool lent_ = false;
  bool quit_ = false;
  std::exception_ptr error_;  // that the worker met, for `finish` to throw
  std::condition_variable changed_;
  std::atomic<bool> recalled_ = false;

  std::thread worker_;
};

}  // namespace instep
