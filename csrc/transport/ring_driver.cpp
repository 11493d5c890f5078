#include "transport/ring_driver.h"

namespace instep {
namespace {

// The worker needs no deadline: the caller recalls it, and has one.
struct Unhurried final : Waiter {
  void still_waiting(Seconds) override {}
  void failed(const std::string&) override {}
};

void push_all(Ring& ring, std::vector<Exchange>& exchanges) {
  for (Exchange& exchange : exchanges) ring.push(std::move(exchange));
  exchanges.clear();
}

}  // namespace

RingDriver::RingDriver(Ring ring, bool use_worker) : ring_(std::move(ring)) {
  if (use_worker) worker_ = std::thread([this] { work(); });
}

RingDriver::~RingDriver() {
  if (!worker_.joinable()) return;
  take_ring_back();
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void RingDriver::poll() {
  if (!worker_.joinable()) {
    push_all(ring_, started_);
    while (ring_.advance()) {
    }
  } else if (!started_.empty()) {
    {
      const std::scoped_lock lock(mutex_);
      std::ranges::move(started_, std::back_inserter(inbox_));
      lent_ = true;
    }
    started_.clear();
    changed_.notify_all();
  }
}

std::optional<int64_t> RingDriver::finish(Waiter& waiter) {
  take_ring_back();
  push_all(ring_, started_);
  while (!ring_.is_idle()) {
    if (!ring_.advance()) ring_.bell().wait([this] { return ring_.can_advance(); }, waiter);
  }
  return ring_.take_suspect();
}

void RingDriver::abandon() {
  take_ring_back();
  started_.clear();
  ring_.forget();
}

void RingDriver::take_ring_back() {
  if (!worker_.joinable()) return;
  recalled_.store(true);
  ring_.bell().ring();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !lent_; });  // at most one move away
  recalled_.store(false);
  push_all(ring_, inbox_);
}

void RingDriver::work() {
  Unhurried waiter;
  const auto can_go_on = [this] { return recalled_.load() || ring_.can_advance(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return lent_ || quit_; });
    if (quit_) return;
    push_all(ring_, inbox_);
    lock.unlock();
    while (!ring_.is_idle() && !recalled_.load()) {
      if (!ring_.advance()) ring_.bell().wait(can_go_on, waiter);
    }
    lock.lock();
    if (inbox_.empty() || recalled_.load()) {
      lent_ = false;
      changed_.notify_all();
    }
  }
}

}  // namespace instep
