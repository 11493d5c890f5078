#include <ATen/record_function.h>

#include "comm/sparse.h"
#include "reductions/bucket_reduction.h"
#include "reductions/flat_buckets.h"

namespace instep {
namespace {

class HookReduction final : public BucketReduction {
 public:
  HookReduction(std::shared_ptr<CommHook> hook, bool as_views)
      : hook_(std::move(hook)), flat_(as_views) {}

  bool takes_whole_buckets() const override { return true; }
  // As in torch, a hook works on `.grad` itself if that is a view of its bucket.
  bool sends_snapshots() const override { return !flat_.are_gradients(); }
  void release_buffers() override { flat_.release(); }
  void replan(const Plan& plan) override { flat_.replan(plan); }

  void receive(Replica& replica, const Plan& plan, size_t param) override {
    if (flat_.are_gradients() && !replica.params()[param].expects_sparse) {
      flat_.load(replica, plan, param);
    }
  }

  void start(Replica& replica, const Plan& plan, size_t bucket, std::span<const size_t> members,
             GradientAverager& averager) override {
    HookBucket given{bucket, plan.buckets.size(), {}, {}};
    for (const size_t index : members) given.params.push_back(replica.params()[index].tensor());
    if (const Param& first = replica.params()[members.front()]; first.expects_sparse) {
      given.buffer = as_sparse_rows(first).clone();
    } else {
      for (const size_t index : members) flat_.load(replica, plan, index);
      given.buffer = flat_.buffer(bucket);
    }
    // Hooks divide by the number of ranks, so this makes their mean the weighted one.
    const Communicator& comm = averager.comm();
    const double scale =
        averager.weights().factors[comm.rank()] * comm.size() / averager.weights().divisor;
    if (scale == 0) {
      given.buffer.zero_();
    } else if (scale != 1) {
      given.buffer.mul_(scale);
    }
    averager.comm().set_hook_in_flight(!given.buffer.is_cpu());
    hook_->start(given);
    ++started_;
  }

  void finish(Replica& replica, const Plan& plan, const States& states, Waiter& waiter) override {
    const size_t started = std::exchange(started_, 0);
    for (size_t bucket = 0; bucket < started; ++bucket) {
      const at::Tensor result = take(waiter);
      const std::vector<size_t>& members = plan.buckets[bucket].members;
      if (const Param& first = replica.params()[members.front()]; first.expects_sparse) {
        const uint8_t state = states[members.front()];
        if (has_any(state)) first.outgoing() = (state & kDense) != 0 ? result.to_dense() : result;
        continue;
      }
      copy_result(result, flat_.buffer(bucket), bucket);
      for (const size_t index : members) {
        if (has_any(states[index])) flat_.store(replica, index);
      }
    }
  }

 private:
  at::Tensor take(Waiter& waiter) {
    RECORD_USER_SCOPE("instep::wait_for_hook");
    const Seconds since = now();
    while (true) {
      if (auto result = hook_->take(kTick)) return *result;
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
