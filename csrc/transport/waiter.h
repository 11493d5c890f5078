#pragma once

#include <string>

#include "base/clock.h"

namespace instep {

// The longest that a blocked transport goes without calling its Waiter.
inline constexpr Seconds kTick = 0.05;

// Decides how long a wait may last. A transport has no deadlines of its own: it reports here, on
// the waiting thread, and the wait ends when the Waiter throws.
class Waiter {
 public:
  virtual ~Waiter() = default;
  // Nothing has moved since `since`.
  virtual void still_waiting(Seconds since) = 0;
  // The backend failed, saying `what`. Throws.
  virtual void failed(const std::string& what) = 0;
};

}  // namespace instep
