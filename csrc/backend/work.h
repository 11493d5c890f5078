#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/queue.h"
#include "base/clock.h"
#include "base/errors.h"

namespace instep {

// torch's handle on a queued collective.
class QueuedWork final : public c10d::Work {
 public:
  // `check_interrupt` throws if the user has asked to stop.
  QueuedWork(std::shared_ptr<Queue> queue, std::shared_ptr<Queue::Job> job,
             std::vector<at::Tensor> results, std::function<void()> check_interrupt)
      : queue_(std::move(queue)),
        job_(std::move(job)),
        results_(std::move(results)),
        check_interrupt_(std::move(check_interrupt)) {}

  bool isCompleted() override { return job_->is_done(); }
  bool isSuccess() const override { return !job_->error(); }
  std::exception_ptr exception() const override { return job_->error(); }
  std::vector<at::Tensor> result() override { return results_; }

  bool wait(std::chrono::milliseconds timeout) override {
    const bool is_timed = timeout > std::chrono::milliseconds::zero();
    const Seconds deadline = is_timed ? now() + std::chrono::duration<double>(timeout).count() : 0;
    const auto on_tick = [&] {
      check_interrupt_();
      if (is_timed && now() > deadline) throw Error("the wait for a collective timed out.");
    };
    queue_->wait(*job_, on_tick, /*may_help=*/!is_timed);
    if (const std::exception_ptr error = job_->error()) std::rethrow_exception(error);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    queue_->then(*job_, [future, job = job_, results = results_] {
      if (const std::exception_ptr error = job->error()) {
        future->setError(error);
      } else {
        future->markCompleted(results);
      }
    });
    return future;
  }

 private:
  const std::shared_ptr<Queue> queue_;
  const std::shared_ptr<Queue::Job> job_;
  const std::vector<at::Tensor> results_;
  const std::function<void()> check_interrupt_;
};

}  // namespace instep
