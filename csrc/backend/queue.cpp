#include "backend/queue.h"

#include <utility>

#include "base/errors.h"
#include "transport/waiter.h"

namespace instep {
namespace {

// A callback that waits on a later job's future would block the only thread that could run it.
thread_local bool is_in_callback = false;

constexpr const char* kReentered =
    "a signal handler used the process group while this rank was waiting in one of its "
    "collectives.\nLet the handler set a flag or raise, and communicate after the collective.";

}  // namespace

std::shared_ptr<Queue::Job> Queue::submit(std::function<void()> run, bool in_background) {
  if (is_inside_job()) throw Error(kReentered);
  auto job = std::make_shared<Job>();
  job->run_ = std::move(run);
  Lock lock(mutex_);
  jobs_.push_back(job);
  if (!in_background) return job;
  if (is_in_callback || is_closed_) {
    lock.unlock();
    wait(*job, [] {});
  } else if (worker_.joinable()) {
    lock.unlock();
    for_worker_.notify_one();
  } else {
    worker_ = std::thread([self = shared_from_this()] { self->work(); });
  }
  return job;
}

void Queue::wait(const Job& job, const std::function<void()>& on_tick, bool may_help) {
  if (!job.is_done() && is_inside_job()) throw Error(kReentered);
  const int blocks = may_help && !is_in_callback ? 1 : 0;
  blocked_callers_ += blocks;
  const auto unblock = [blocks](Queue* queue) { queue->blocked_callers_ -= blocks; };
  const std::unique_ptr<Queue, decltype(unblock)> on_exit(this, unblock);
  Lock lock(mutex_);
  while (!job.is_done()) {
    if (may_help && has_work()) {
      run_next(lock);
    } else if (for_waiters_.wait_for(lock, std::chrono::duration<double>(kTick)) ==
               std::cv_status::timeout) {
      lock.unlock();
      on_tick();
      lock.lock();
    }
  }
}

void Queue::then(Job& job, std::function<void()> callback) {
  Lock lock(mutex_);
  if (job.is_done()) {
    lock.unlock();
    callback();
  } else {
    job.callbacks_.push_back(std::move(callback));
  }
}

void Queue::run_next(Lock& lock) {
  std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  is_running_ = true;
  runner_ = std::this_thread::get_id();
  lock.unlock();
  try {
    std::exchange(job->run_, nullptr)();
  } catch (...) {
    job->error_ = std::current_exception();
  }
  lock.lock();
  job->is_done_.store(true);
  is_running_ = false;
  runner_ = std::thread::id();
  auto callbacks = std::move(job->callbacks_);
  if (has_work()) for_worker_.notify_one();
  for_waiters_.notify_all();
  // What is dropped here may take the GIL, whose holder may be waiting for the lock.
  lock.unlock();
  const bool was_in_callback = std::exchange(is_in_callback, true);
  for (const auto& callback : std::exchange(callbacks, {})) callback();
  is_in_callback = was_in_callback;
  job.reset();
  lock.lock();
}

void Queue::work() {
  pthread_setname_np(pthread_self(), "instep-backend");
  Lock lock(mutex_);
  while (true) {
    for_worker_.wait(lock, [this] { return has_work() || is_closed_; });
    if (!has_work()) return;
    run_next(lock);
  }
}

void Queue::close() {
  Lock lock(mutex_);
  is_closed_ = true;
  std::thread worker = std::move(worker_);
  lock.unlock();
  for_worker_.notify_one();
  if (!worker.joinable()) return;
  // A callback may drop the last reference to whatever closes the queue.
  if (worker.get_id() == std::this_thread::get_id()) {
    worker.detach();
  } else {
    worker.join();
  }
}

}  // namespace instep
