#pragma once

#include <cstdint>

namespace instep {

struct ProcessState {
  enum Life : uint8_t { kRunning, kStopped, kEnded };

  Life life = kEnded;
  uint64_t started = 0;  // in clock ticks since boot
};

// Reads /proc. A process that has exited but not been reaped has ended.
ProcessState look_at_process(int64_t pid);

// For a loader's worker. SIGTERM ends this process only if `owner` has sent it, or has ended.
// Unlike a signal mask, this does not reach the programs that the process starts.
void obey_sigterm_only_from(int64_t owner);

}  // namespace instep
