#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "transport/shm/collective_op.h"

namespace instep {

// Decides which thread moves an Engine. With a core to spare, a worker does it while the caller
// goes on with backward. Without one, handing work over would only add context switches, so the
// caller makes whatever moves need no waiting. Either way the caller does the rest in `finish`.
// Ranks need not choose alike. For one calling thread at a time.
class Driver {
 public:
  Driver(std::unique_ptr<Engine> engine, bool use_worker);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  // Queues an exchange. Nothing moves before the next `poll` or `finish`.
  void start(Exchange exchange) { started_.push_back(std::move(exchange)); }
  // Never waits for a peer.
  void poll();
  // Completes every exchange, and returns the engine's suspect.
  std::optional<int64_t> finish(Waiter& waiter);
  // Once this returns, no queued memory is touched again.
  void abandon();

 private:
  void take_engine_back();
  void work();

  const std::unique_ptr<Engine> engine_;  // the worker's while `lent_`, otherwise the caller's
  std::vector<Exchange> started_;

  std::mutex mutex_;  // guards the three below
  std::vector<Exchange> inbox_;
  bool lent_ = false;
  bool quit_ = false;
  std::condition_variable changed_;
  std::atomic<bool> recalled_ = false;

  std::thread worker_;
};

}  // namespace instep
