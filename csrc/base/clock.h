#pragma once

#include <chrono>

namespace instep {

using Seconds = double;

// Seconds on the host's monotonic clock, the one behind Python's time.monotonic().
inline Seconds now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace instep
