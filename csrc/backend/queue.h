#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace instep {

// Runs jobs one at a time, in the order they came. A thread that waits for a job runs it, and those
// before it, itself; a worker thread runs the jobs that nobody waits for yet. So a blocking call
// costs no hand-over between threads. Thread safe. Create it with std::make_shared, and `close` it.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  class Job {
   public:
    bool is_done() const { return is_done_.load(); }  // acquires the job's work, and `error_`
    std::exception_ptr error() const { return is_done() ? error_ : nullptr; }

   private:
    friend Queue;

    std::function<void()> run_;
    std::vector<std::function<void()>> callbacks_;
    std::exception_ptr error_;
    std::atomic<bool> is_done_ = false;
  };

  // The caller must wait for a job that is not `in_background`.
  std::shared_ptr<Job> submit(std::function<void()> run, bool in_background);
  // Calls `on_tick` while another thread is busy; an exception from it ends the wait, not the job.
  // A caller that may not help is one that will give up by itself.
  void wait(const Job& job, const std::function<void()>& on_tick, bool may_help = true);
  // Whether a thread of the user's can do nothing until a job is done.
  bool blocks_caller() const { return blocked_callers_ > 0; }
  // Whether this thread is in the middle of a job, as it is in a signal handler during a long wait.
  // It could never finish another.
  bool is_inside_job() const { return runner_ == std::this_thread::get_id(); }
  // Calls `callback` once the job is done, on whichever thread did it.
  void then(Job& job, std::function<void()> callback);
  // Ends the worker once it has nothing to do. Later jobs run as they are submitted.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool has_work() const { return !jobs_.empty() && !is_running_; }
  void run_next(Lock& lock);
  void work();

  std::atomic<int> blocked_callers_ = 0;
  std::atomic<std::thread::id> runner_;

  std::mutex mutex_;  // guards all below
  std::deque<std::shared_ptr<Job>> jobs_;
  bool is_running_ = false;
  bool is_closed_ = false;
  std::condition_variable for_worker_;
  std::condition_variable for_waiters_;
  std::thread worker_;  // started on first need
};

}  // namespace instep
