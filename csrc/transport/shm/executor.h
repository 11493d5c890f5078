#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "transport/shm/collective_op.h"

namespace instep {

// Decides which thread moves an Algorithm. With a core to spare, a worker does it while the caller
// goes on with backward. Without one, handing work over would only add context switches, so the
// caller makes whatever moves need no waiting. Either way the caller does the rest in `wait`.
// Ranks need not choose alike. For one calling thread at a time.
class Executor {
 public:
  Executor(std::unique_ptr<Algorithm> algorithm, bool use_worker);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Queues a collective, and returns its number. Nothing moves before the next `poll` or `wait`.
  uint64_t start(CollectiveOp collective);
  uint64_t started() const { return started_; }
  uint64_t completed() const { return completed_.load(); }  // acquires what the worker wrote
  // Never waits for a peer.
  void poll();
  // Completes the collectives up to `number`.
  void wait(uint64_t number, Waiter& waiter);
  // The algorithm's, once all have completed.
  std::optional<int64_t> take_non_finite();
  // Once this returns, no queued memory is touched again.
  void abandon();

 private:
  void take_algorithm_back();
  void push_all(std::vector<CollectiveOp>& collectives);
  bool advance();
  void work();

  // These two are the worker's while `lent_`, and otherwise the caller's.
  const std::unique_ptr<Algorithm> algorithm_;
  uint64_t pushed_ = 0;
  std::atomic<uint64_t> completed_ = 0;
  uint64_t started_ = 0;
  std::vector<CollectiveOp> unsent_;

  std::mutex mutex_;  // guards the four below
  std::vector<CollectiveOp> inbox_;
  bool lent_ = false;
  bool quit_ = false;
  std::exception_ptr error_;  // that the worker met, for `wait` to throw
  std::condition_variable changed_;
  // Each makes the worker stop moving data and look at the above.
  std::atomic<bool> recalled_ = false;
  std::atomic<bool> has_inbox_ = false;

  std::thread worker_;
};

}  // namespace instep
