#include "transport/shm/executor.h"

namespace instep {
namespace {

// The worker needs no deadline: the caller recalls it, and has one.
struct Unhurried final : Waiter {
  void still_waiting(Seconds) override {}
  void failed(const std::string&) override {}
};

void push_all(Engine& engine, std::vector<Exchange>& exchanges) {
  for (Exchange& exchange : exchanges) engine.push(std::move(exchange));
  exchanges.clear();
}

}  // namespace

Driver::Driver(std::unique_ptr<Engine> engine, bool use_worker) : engine_(std::move(engine)) {
  if (use_worker) worker_ = std::thread([this] { work(); });
}

Driver::~Driver() {
  if (!worker_.joinable()) return;
  take_engine_back();
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void Driver::poll() {
  if (!worker_.joinable()) {
    push_all(*engine_, started_);
    while (engine_->advance()) {
    }
  } else if (!started_.empty()) {
    {
      const std::scoped_lock lock(mutex_);
      std::ranges::move(started_, std::back_inserter(inbox_));
      lent_ = true;
    }
    started_.clear();
    changed_.notify_all();
  }
}

std::optional<int64_t> Driver::finish(Waiter& waiter) {
  take_engine_back();
  push_all(*engine_, started_);
  while (!engine_->is_idle()) {
    if (engine_->advance()) continue;
    if (const auto failure = engine_->failure()) waiter.failed(*failure);
    engine_->bell().wait([this] { return engine_->can_advance(); }, waiter, engine_->vigilance());
  }
  return engine_->take_suspect();
}

void Driver::abandon() {
  take_engine_back();
  started_.clear();
  engine_->forget();
}

void Driver::take_engine_back() {
  if (!worker_.joinable()) return;
  recalled_.store(true);
  engine_->bell().ring();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !lent_; });  // at most one move away
  recalled_.store(false);
  push_all(*engine_, inbox_);
}

void Driver::work() {
  Unhurried waiter;
  const auto can_go_on = [this] { return recalled_.load() || engine_->can_advance(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return lent_ || quit_; });
    if (quit_) return;
    push_all(*engine_, inbox_);
    lock.unlock();
    while (!engine_->is_idle() && !recalled_.load()) {
      if (!engine_->advance()) engine_->bell().wait(can_go_on, waiter, engine_->vigilance());
    }
    lock.lock();
    if (inbox_.empty() || recalled_.load()) {
      lent_ = false;
      changed_.notify_all();
    }
  }
}

}  // namespace instep
