#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <functional>

#include "transport/waiter.h"

namespace instep {

inline constexpr size_t kCacheLine = 128;  // two lines on x86, which fetches them in pairs

// Lets processes sleep until something in shared memory changes. It lives in that memory, where all
// zeros is its initial state.
//
// No wake-up is lost as long as the change is a sequentially consistent store that precedes
// `notify`, and `ready` reads it with a sequentially consistent load: then either the notifier sees
// the sleeper's count or the sleeper sees the change.
class alignas(kCacheLine) FutexEvent {
 public:
  // Waking from a futex takes tens of microseconds, which is little beside a wait this long.
  static constexpr Seconds kYieldTime = 2e-3;

  // Costs one load when nobody sleeps.
  void notify();

  // Returns once `ready()`. Spins for microseconds, then yields the core to any rank that needs
  // it, and after `yield_time` sleeps. Beside busy processes it does not yield.
  void wait(const std::function<bool()>& ready, Waiter& waiter, Seconds yield_time = kYieldTime);
  // The same with no deadline, for a thread that is idle most of the time.
  void sleep_until(const std::function<bool()>& ready);

 private:
  void sleep_unless(const std::function<bool()>& ready, const timespec* limit);

  std::atomic<uint32_t> generation_;  // the futex word
  std::atomic<uint32_t> sleepers_;
};

static_assert(sizeof(FutexEvent) == kCacheLine);
static_assert(std::atomic<uint32_t>::is_always_lock_free);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace instep
