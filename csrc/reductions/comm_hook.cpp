#include <ATen/record_function.h>

#include "comm/collectives.h"
#include "reductions/flat_buckets.h"
#include "reductions/reductions.h"

namespace instep {
namespace {

// A hook's own collective fails when a rank dies. The watchdog then names that rank.
auto explaining_losses(Waiter& waiter, const auto& call_hook) {
  try {
    return call_hook();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string text = error.what();
    for (const char* sign :
         {"Connection closed by peer", "Connection reset by peer", "Broken pipe"}) {
      if (text.find(sign) != std::string::npos) waiter.failed(text);
    }
    throw;
  }
}

class HookReduction final : public BucketReduction {
 public:
  HookReduction(std::shared_ptr<CommHook> hook, bool as_views)
      : hook_(std::move(hook)), flat_(as_views) {}

  void replan(const Plan& plan) override { flat_.replan(plan); }
  // A hook may use any group.
  DeviceKinds shared_kinds(DeviceKinds) const override { return {true, true}; }
  Hold begin(Step&) override { return task::may_reenter() ? Hold::kReentrant : Hold::kNone; }

  // As in torch, a hook works on `.grad` itself if that is a view of its bucket.
  void receive(Step& step, size_t param) override {
    if (!flat_.are_gradients()) {
      if (step.wants_snapshots()) step.params()[param].take_snapshot();
    } else if (!step.params()[param].expects_sparse) {
      flat_.load(step, param);
    }
  }

  size_t launch_limit(const Step& step) const override { return step.plan().buckets.size(); }

  void launch(Step& step, std::span<const size_t> members) override {
    HookBucket given{step.started(), step.plan().buckets.size(), {}, {}};
    for (const size_t index : members) given.params.push_back(step.params()[index].tensor());
    if (const Param& first = step.params()[members.front()]; first.expects_sparse) {
      given.buffer = as_sparse_rows(first).clone();
    } else {
      for (const size_t index : members) flat_.load(step, index);
      given.buffer = flat_.buffer(given.index);
    }
    // Hooks divide by the number of ranks, so this makes their mean the weighted one.
    const Weights& weights = step.averager().weights();
    const double scale = weights.factors[step.comm().rank()] * step.comm().size() / weights.divisor;
    if (scale == 0) {
      given.buffer.zero_();
    } else if (scale != 1) {
      given.buffer.mul_(scale);
    }
    step.comm().set_hook_in_flight(!given.buffer.is_cpu());
    start_hook(step.comm(), given);
    ++started_;
  }

  void add(Step& step, at::Tensor& gradient, size_t param) override {
    step.averager().add(gradient, step.params()[param], param);
  }

  // All hooks run before the round, because another rank's may be blocked until ours has run. But a
  // hook may step an optimizer, so after a failure on the CPU it runs only if another rank's has.
  // The order of collectives goes unchecked, since a hook's callbacks may issue them at any time.
  void close(Step& step, bool failed) override {
    if (!step.averager().weights().nobody_counts() &&
        (!failed || step.comm().shared_kinds().accelerator)) {
      while (step.started() < step.plan().buckets.size()) step.start_next_bucket();
    }
    step.post_end(0, failed);
    step.end_round().collect();
  }

  void finish(Step& step) override {
    const size_t started = std::exchange(started_, 0);
    for (size_t bucket = 0; bucket < started; ++bucket) {
      const at::Tensor result = take(step.comm().watchdog());
      const std::vector<size_t>& members = step.plan().buckets[bucket].members;
      if (const size_t first = members.front(); step.params()[first].expects_sparse) {
        if (!step.end_round().has_gradient(first)) continue;
        step.params()[first].outgoing() =
            step.end_round().has_state(first, kDense) ? result.to_dense() : result;
        continue;
      }
      copy_result(result, flat_.buffer(bucket), bucket);
      for (const size_t index : members) {
        if (step.end_round().has_gradient(index)) flat_.store(step, index);
      }
    }
    step.comm().set_hook_in_flight(false);
    for (const Param& param : step.params()) param.put_back_snapshot();
  }

  bool has_stray_writes() const override { return true; }
  void end(Step& step) override { flat_.end(step); }

 private:
  // After a failed backward the hook is called again for the bucket that it raised in. That would
  // repeat any collective that it had issued.
  void start_hook(Communicator& comm, const HookBucket& bucket) {
    const uint64_t before = collectives_of_thread(shared_kinds({}));
    try {
      explaining_losses(comm.watchdog(), [&] { hook_->start(bucket); });
    } catch (...) {
      if (collectives_of_thread(shared_kinds({})) != before) comm.fail(std::current_exception());
      throw;
    }
  }

  at::Tensor take(Waiter& waiter) {
    RECORD_USER_SCOPE("instep::wait_for_hook");
    const Seconds since = now();
    while (true) {
      if (auto result = explaining_losses(waiter, [&] { return hook_->take(kTick); }))
        return *result;
      waiter.still_waiting(since);
    }
  }

  static void copy_result(const at::Tensor& result, const at::Tensor& buffer, size_t bucket) {
    if (result.numel() != buffer.numel()) {
      throw Error(cat("the communication hook returned ", result.numel(), " values for bucket ",
                      bucket, ", which holds ", buffer.numel(), "."));
    }
    const bool is_buffer = result.is_alias_of(buffer) && result.data_ptr() == buffer.data_ptr() &&
                           result.scalar_type() == buffer.scalar_type();
    if (!is_buffer) buffer.copy_(result.reshape({-1}));
  }

  const std::shared_ptr<CommHook> hook_;
  FlatBuckets flat_;
  size_t started_ = 0;
};

}  // namespace

std::unique_ptr<BucketReduction> make_hook_reduction(std::shared_ptr<CommHook> hook,
                                                     bool as_views) {
  return std::make_unique<HookReduction>(std::move(hook), as_views);
}

}  // namespace instep
