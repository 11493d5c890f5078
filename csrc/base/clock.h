#pragma once

#include <chrono>

namespace instep {

using Seconds = double;

// Seconds on the host's monotonic clock, the one behind Python's time.monotonic().
inline Seconds now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Adds its own lifetime to a total.
class ScopedTimer {
 public:
  explicit ScopedTimer(Seconds& total) : total_(total) {}
  ScopedTimer(const ScopedTimer&) = delete;
  ScopedTimer& operator=(const ScopedTimer&) = delete;
  ~ScopedTimer() { total_ += now() - start_; }

 private:
  Seconds& total_;
  const Seconds start_ = now();
};

}  // namespace instep
