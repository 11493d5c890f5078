#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "transport/ring.h"

namespace instep {

// Decides which thread moves a Ring. With a core to spare, a worker does it while the caller goes
// on with backward. Without one, handing work over would only add context switches, so the caller
// makes whatever moves need no waiting. Either way the caller does the rest in `finish`. Ranks need
// not choose alike. For one calling thread at a time.
class RingDriver {
 public:
  RingDriver(Ring ring, bool use_worker);
  RingDriver(const RingDriver&) = delete;
  RingDriver& operator=(const RingDriver&) = delete;
  ~RingDriver();

  // Queues an exchange. Nothing moves before the next `poll` or `finish`.
  void start(Exchange exchange) { started_.push_back(std::move(exchange)); }
  // Never waits for a peer.
  void poll();
  // Completes every exchange, and returns the ring's suspect.
  std::optional<int64_t> finish(Waiter& waiter);
  // Once this returns, no queued memory is touched again.
  void abandon();

 private:
  void take_ring_back();
  void work();

  Ring ring_;  // the worker's while `lent_`, otherwise the caller's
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
