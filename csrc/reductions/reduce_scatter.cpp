// Each bucket's gradients are freed as it starts, and a backward that runs far ahead of its buckets
// waits for them. So, as on a shared backend, every rank owes all of the plan's early buckets. A
// rank adds its own part of each mean to a GradShard, which it keeps from step to step.
//
// That is the one wait in mid-backward on a private transport. A peer may be unable to end it: its
// graph may differ, and lead it to a collective or a wrapper that this rank has yet to reach. So
// the wait times out after 5 s, which costs memory and changes no result. Each timeout divides the
// next limit by 10, and each step without one raises it by 5%.
#include "reductions/reductions.h"

namespace instep {
namespace {

struct TimedOut : std::exception {};

class TimedWaiter final : public Waiter {
 public:
  TimedWaiter(Watchdog& watchdog, Seconds timeout) : watchdog_(watchdog), timeout_(timeout) {}

  void still_waiting(Seconds since) override {
    watchdog_.check_presence(since);
    if (now() - since >= timeout_) throw TimedOut();
  }
  void failed(const std::string& what) override { watchdog_.failed(what); }

 private:
  Watchdog& watchdog_;
  const Seconds timeout_;
};

class ReduceScatter final : public AllReduce {
 public:
  ReduceScatter(std::vector<Sharding> shardings, size_t backpressure_bytes)
      : shardings_(std::move(shardings)), allowance_(backpressure_bytes) {}

  void attach(Replica& replica) override { replica.set_shardings(std::move(shardings_)); }

  Hold begin(Step& step) override {
    const double change = std::exchange(has_timed_out_, false) ? 0.1 : 1.05;
    timeout_ = std::clamp(timeout_ * change, kTick, kLongestTimeout);
    bytes_ = 0;
    for (const Param& param : step.params()) {
      const auto& [shard, placeholder] = param.sharding;
      if (shard && !param.stored_grad) shard->open(param.grad(), placeholder);
    }
    return Hold::kNone;
  }

  Hold agree(Step& step, Hold hold) override {
    scatters_ = ranks_with(step.begin_headers(), Header::kWhole).empty();
    return AllReduce::agree(step, hold);
  }

  void receive(Step& step, size_t param) override {
    bytes_ += step.params()[param].grad().nbytes();
    if (bytes_ >= allowance_ && !has_timed_out_ && step.next_may_start()) wait_for_buckets(step);
  }

  size_t launch_limit(const Step& step) const override { return step.plan().early_buckets; }

  void add(Step& step, at::Tensor& gradient, size_t param) override {
    const Param& owner = step.params()[param];
    if (!scatters_ || !owner.sharding.shard) return AllReduce::add(step, gradient, param);
    step.averager().add_sharded(gradient, owner, param, owner.sharding.shard);
  }

  void close(Step& step, bool failed) override {
    const bool drops_all = step.averager().weights().nobody_counts();
    for (const Param& param : step.params()) {
      if (drops_all && !failed && param.sharding.shard) param.sharding.shard->clear();
    }
    AllReduce::close(step, failed);
    for (size_t i = 0; scatters_ && i < step.params().size(); ++i) {
      if (step.plan().bucket_of[i] >= step.started()) continue;
      // The bucket has gone, with zeros for a missing gradient and a sparse one made dense.
      if (!step.end_round().has_gradient(i)) step.params()[i].grad().reset();
      if (step.end_round().has_state(i, kSparse)) step.end_round().add_state(i, kDense);
    }
  }

  void end(Step& step) override {
    AllReduce::end(step);
    for (size_t i = 0; i < step.params().size(); ++i) {
      const Param& param = step.params()[i];
      const auto& [shard, placeholder] = param.sharding;
      if (shard && !param.stored_grad)
        shard->close(param.grad(), placeholder, step.end_round().has_gradient(i));
    }
  }

 protected:
  size_t buckets_owed(Step& step) const override {
    return scatters_ ? step.plan().early_buckets : AllReduce::buckets_owed(step);
  }

  void prepare_owed(Step& step, bool has_gaps, bool failed) override {
    if (!scatters_) return AllReduce::prepare_owed(step, has_gaps, failed);
    // So that the zeros for missing gradients take up one bucket at a time.
    if (has_gaps || step.device_of(step.started()).is_cpu()) step.drain(step.comm().watchdog());
  }

  void flush(Step& step) override {
    const bool has_cpu =
        std::ranges::any_of(step.context().replica.devices(), &c10::Device::is_cpu);
    // With no worker thread, CPU data moves only while this rank waits.
    scatters_&& has_cpu ? step.drain(step.comm().watchdog()) : AllReduce::flush(step);
  }

 private:
  static constexpr Seconds kLongestTimeout = 5;

  void wait_for_buckets(Step& step) {
    bytes_ = 0;
    Watchdog& watchdog = step.comm().watchdog();
    TimedWaiter timed(watchdog, timeout_);
    // A shared CPU backend gets its batches as buffers come free, so its wait must not time out.
    const bool is_timed =
        !step.is_shared(step.started()) || !step.device_of(step.started()).is_cpu();
    try {
      step.catch_up(is_timed ? static_cast<Waiter&>(timed) : watchdog);
    } catch (const TimedOut&) {
      has_timed_out_ = true;
    }
  }

  std::vector<Sharding> shardings_;  // until `attach`
  // Bytes of gradients between two waits. Each wait costs the difference between the ranks' speeds
  // since the last.
  const size_t allowance_;
  size_t bytes_ = 0;
  bool has_timed_out_ = false;
  Seconds timeout_ = kLongestTimeout;
  bool scatters_ = false;  // in this step; otherwise some rank needs whole gradients
};

}  // namespace

std::unique_ptr<BucketReduction> make_reduce_scatter(std::vector<Sharding> shardings,
                                                     size_t backpressure_bytes) {
  return std::make_unique<ReduceScatter>(std::move(shardings), backpressure_bytes);
}

}  // namespace instep
