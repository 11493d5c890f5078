#include "transport/shm/executor.h"

namespace instep {
namespace {

// The worker needs no deadline: the caller recalls it, and has one.
struct NoDeadline final : Waiter {
  void still_waiting(Seconds) override {}
  void failed(const std::string&) override {}
};

void push_all(Algorithm& algorithm, std::vector<CollectiveOp>& collectives) {
  for (CollectiveOp& collective : collectives) algorithm.push(std::move(collective));
  collectives.clear();
}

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

void Executor::poll() {
  if (!worker_.joinable()) {
    push_all(*algorithm_, started_);
    while (algorithm_->advance()) {
    }
  } else if (!started_.empty()) {
    {
      const std::scoped_lock lock(mutex_);
      std::ranges::move(started_, std::back_inserter(inbox_));
      lent_ = !error_;
    }
    started_.clear();
    changed_.notify_all();
  }
}

std::optional<int64_t> Executor::finish(Waiter& waiter) {
  take_algorithm_back();
  if (error_) std::rethrow_exception(error_);  // the worker is idle, so this needs no lock
  push_all(*algorithm_, started_);
  while (!algorithm_->is_idle()) {
    if (algorithm_->advance()) continue;
    if (const auto failure = algorithm_->failure()) waiter.failed(*failure);
    algorithm_->event().wait([this] { return algorithm_->can_advance(); }, waiter,
                             algorithm_->yield_time());
  }
  return algorithm_->take_non_finite();
}

void Executor::abandon() {
  take_algorithm_back();
  started_.clear();
  algorithm_->forget();
}

void Executor::take_algorithm_back() {
  if (!worker_.joinable()) return;
  recalled_.store(true);
  algorithm_->event().notify();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !lent_; });  // at most one move away
  recalled_.store(false);
  push_all(*algorithm_, inbox_);
}

void Executor::work() {
  NoDeadline waiter;
  const auto can_go_on = [this] { return recalled_.load() || algorithm_->can_advance(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return lent_ || quit_; });
    if (quit_) return;
    push_all(*algorithm_, inbox_);
    lock.unlock();
    std::exception_ptr error;
    try {
      while (!algorithm_->is_idle() && !recalled_.load()) {
        if (algorithm_->advance()) continue;
        algorithm_->event().wait(can_go_on, waiter, algorithm_->yield_time());
      }
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) error_ = error;
    if (inbox_.empty() || recalled_.load() || error_) {
      lent_ = false;
      changed_.notify_all();
    }
  }
}

}  // namespace instep
