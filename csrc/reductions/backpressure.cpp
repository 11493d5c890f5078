#include "reductions/backpressure.h"

#include <algorithm>
#include <utility>

namespace instep {
namespace {

struct GaveUp : std::exception {};

class Impatient final : public Waiter {
 public:
  Impatient(Vigil& vigil, Seconds patience) : vigil_(vigil), patience_(patience) {}

  void still_waiting(Seconds since) override {
    vigil_.check_presence(since);
    if (now() - since >= patience_) throw GaveUp();
  }
  void failed(const std::string& what) override { vigil_.failed(what); }

 private:
  Vigil& vigil_;
  const Seconds patience_;
};

}  // namespace

void Backlog::begin_step() {
  const double change = std::exchange(has_given_up_, false) ? 0.1 : 1.05;
  patience_ = std::clamp(patience_ * change, kTick, kMostPatience);
  bytes_ = 0;
}

void Backlog::drain(Vigil& vigil, bool may_give_up, const std::function<void(Waiter&)>& drain) {
  bytes_ = 0;
  if (!may_give_up) return drain(vigil);
  Impatient waiter(vigil, patience_);
  try {
    drain(waiter);
  } catch (const GaveUp&) {
    has_given_up_ = true;
  }
}

}  // namespace instep
