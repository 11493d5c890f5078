#include "transport/shm/futex_event.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace instep {
namespace {

constexpr Seconds kSpin = 3e-6;
// A yield that takes this long has given a busy process a whole time slice, whereas the scheduler
// lets a thread that wakes from a futex in at once. So for a while, waits spin and then sleep.
constexpr Seconds kLongYield = 500e-6;
constexpr Seconds kSpinBesideBusy = 20e-6;
constexpr Seconds kBusyTime = 1;
std::atomic<Seconds> busy_until = 0;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void FutexEvent::notify() {
  if (sleepers_.load() == 0) return;
  generation_.fetch_add(1);
  syscall(SYS_futex, &generation_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void FutexEvent::wait(const std::function<bool()>& ready, Waiter& waiter, Seconds yield_time) {
  if (ready()) return;
  const Seconds since = now();
  Seconds reported = since;
  while (!ready()) {
    const Seconds time = now();
    const bool is_busy = time < busy_until.load(std::memory_order_relaxed);
    if (time - since < (is_busy ? kSpinBesideBusy : kSpin)) {
      relax();
    } else if (time - since < yield_time && !is_busy) {
      sched_yield();
      if (now() - time > kLongYield) busy_until.store(time + kBusyTime, std::memory_order_relaxed);
    } else if (time - reported >= kTick) {
      waiter.still_waiting(since);
      reported = now();
    } else {
      const timespec tick{0, static_cast<long>(kTick * 1e9)};
      sleep_unless(ready, &tick);
    }
  }
}

void FutexEvent::sleep_until(const std::function<bool()>& ready) {
  while (!ready()) sleep_unless(ready, nullptr);
}

void FutexEvent::sleep_unless(const std::function<bool()>& ready, const timespec* limit) {
  sleepers_.fetch_add(1);
  const uint32_t generation = generation_.load();
  if (!ready()) syscall(SYS_futex, &generation_, FUTEX_WAIT, generation, limit, nullptr, 0);
  sleepers_.fetch_sub(1);
}

}  // namespace instep
