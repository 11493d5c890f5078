#pragma once

#include <functional>
#include <optional>

#include "transport/waiter.h"

namespace instep {

// A collective that has been issued.
class Work {
 public:
  virtual ~Work() = default;
  // Whether `wait` would return, or fail, at once.
  virtual bool is_done() = 0;
  virtual void wait(Waiter& waiter) = 0;
  // Calls `callback`, on any thread, once it is done. A backend with no futures never does.
  virtual void then(std::function<void()> callback) = 0;

  // Once it is done: what the backend said, if it failed.
  std::optional<std::string> failure() {
    struct FailureRecorder final : Waiter {
      void still_waiting(Seconds) override {}
      void failed(const std::string& what) override { heard = what; }
      std::optional<std::string> heard;
    } recorder;
    wait(recorder);
    return recorder.heard;
  }
};

}  // namespace instep
