#include "transport/shm/executor.h"

#include <utility>

namespace instep {
namespace {

// The worker needs no deadline: the caller recalls it, and has one.
struct NoDeadline final : Waiter {
  void still_waiting(Seconds) override {}
  void failed(const std::string&) override {}
};

}  // namespace

Executor::Executor(std::unique_ptr<Algorithm> algorithm, bool use_worker)
    : algorithm_(std::move(algorithm)) {
  if (use_worker) worker_ = std::thread([this] { work(); });
}

Executor::~Executor() {
  if (!worker_.joinable()) return;
  take_algorithm_back();
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

uint64_t Executor::start(CollectiveOp collective) {
  if (collective.source.bytes() == 0) return started_;
  unsent_.push_back(std::move(collective));
  return ++started_;
}

void Executor::poll() {
  if (!worker_.joinable()) {
    push_all(unsent_);
    while (advance()) {
    }
  } else if (completed() < started_) {
    std::unique_lock lock(mutex_);
    if (lent_ && unsent_.empty()) return;
    std::ranges::move(std::exchange(unsent_, {}), std::back_inserter(inbox_));
    has_inbox_ = true;
    const bool was_lent = std::exchange(lent_, !error_);
    lock.unlock();
    was_lent ? algorithm_->event().notify() : changed_.notify_all();
  }
}

void Executor::wait(uint64_t number, Waiter& waiter) {
  if (completed() >= number) return;
  take_algorithm_back();
  if (error_) std::rethrow_exception(error_);  // the worker is idle, so this needs no lock
  push_all(unsent_);
  while (completed() < number) {
    if (advance()) continue;
    if (const auto failure = algorithm_->failure()) waiter.failed(*failure);
    algorithm_->event().wait([this] { return algorithm_->can_advance(); }, waiter,
                             algorithm_->yield_time());
  }
}

std::optional<int64_t> Executor::take_non_finite() {
  take_algorithm_back();
  return algorithm_->take_non_finite();
}

void Executor::abandon() {
  take_algorithm_back();
  unsent_.clear();
  algorithm_->forget();
}

void Executor::take_algorithm_back() {
  if (!worker_.joinable()) return;
  std::unique_lock lock(mutex_);
  if (lent_) {
    recalled_ = true;
    algorithm_->event().notify();
    changed_.wait(lock, [this] { return !lent_; });  // at most one move away
    recalled_ = false;
  }
  push_all(inbox_);
}

void Executor::push_all(std::vector<CollectiveOp>& collectives) {
  for (CollectiveOp& collective : collectives) algorithm_->push(std::move(collective));
  pushed_ += collectives.size();
  collectives.clear();
}

bool Executor::advance() {
  if (!algorithm_->advance()) return false;
  completed_.store(pushed_ - algorithm_->pending());  // releases the results
  return true;
}

void Executor::work() {
  NoDeadline waiter;
  const auto is_wanted = [this] { return recalled_ || has_inbox_; };
  const auto can_go_on = [&] { return is_wanted() || algorithm_->can_advance(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return lent_ || quit_; });
    if (quit_) return;
    push_all(inbox_);
    has_inbox_ = false;
    lock.unlock();
    std::exception_ptr error;
    try {
      while (algorithm_->pending() > 0 && !is_wanted()) {
        if (!advance()) algorithm_->event().wait(can_go_on, waiter, algorithm_->yield_time());
      }
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) error_ = error;
    if (!has_inbox_ || recalled_ || error_) {
      lent_ = false;
      changed_.notify_all();
    }
  }
}

}  // namespace instep
