#include "autograd/backward_call.h"

#include <algorithm>

namespace instep {
namespace {

// How long another device's thread may take to finish its node, after the task has failed.
constexpr std::chrono::seconds kNodeLimit{10};

// The engine carries this state to its threads. torch itself leaves the slot unused.
auto debug_info_slot() {
  return c10::DebugInfoKind::PRODUCER_INFO;
}

}  // namespace

void BackwardCall::run(const std::function<void()>& engine) {
  const c10::DebugInfoGuard guard(debug_info_slot(), shared_from_this());
  engine();
}

void BackwardCall::end(bool at_once) {
  std::unique_lock lock(mutex_);
  taken_over_.wait_for(lock, kNodeLimit, [this] { return expected_ == 0; });
  has_ended_ = true;
  Listeners listeners = std::exchange(listeners_, {});
  lock.unlock();
  std::ranges::sort(listeners, {}, &BackwardListener::serial);
  for (const auto& listener : listeners) {
    is_nested_ ? call_at_end(listener) : listener->on_backward_failure(at_once);
  }
}

void BackwardCall::mark_results(const std::function<Tensors()>& results) {
  std::unique_lock lock(mutex_);
  const auto markers = std::exchange(markers_, {});
  lock.unlock();
  if (markers.empty()) return;
  for (const at::Tensor& result : results()) {
    for (const auto& listener : markers) mark_output(result, listener);
  }
}

std::shared_ptr<BackwardCall> BackwardCall::current() {
  auto* call = dynamic_cast<BackwardCall*>(c10::ThreadLocalDebugInfo::get(debug_info_slot()));
  return call != nullptr ? call->shared_from_this() : nullptr;
}

void BackwardCall::expect_listeners() {
  const std::scoped_lock lock(mutex_);
  ++expected_;
}

void BackwardCall::take_over(Listeners listeners) {
  std::unique_lock lock(mutex_);
  --expected_;
  taken_over_.notify_all();
  if (!has_ended_) return (void)std::ranges::move(listeners, std::back_inserter(listeners_));
  lock.unlock();
  for (const auto& listener : listeners) listener->on_backward_failure(/*at_once=*/false);
}

void BackwardCall::request_marks(std::weak_ptr<BackwardListener> listener) {
  const std::scoped_lock lock(mutex_);
  markers_.push_back(std::move(listener));
}

}  // namespace instep
