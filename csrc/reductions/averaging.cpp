#include "reductions/bucket_reduction.h"
#include "reductions/flat_buckets.h"

namespace instep {
namespace {

class AllReduce : public BucketReduction {
 public:
  bool takes_whole_buckets() const override { return false; }
  void replan(const Plan&) override {}
  void receive(Replica&, const Plan&, size_t) override {}

  void start(Replica& replica, const Plan&, size_t, std::span<const size_t> members,
             GradientAverager& averager) override {
    for (const size_t index : members) {
      const Param& param = replica.params()[index];
      averager.add(param.outgoing(), param, index);
    }
    averager.start();
  }

  void finish(Replica&, const Plan&, const States&, Waiter&) override {}
};

class AllReduceInViews final : public AllReduce {
 public:
  void replan(const Plan& plan) override { flat_.replan(plan); }

  // Copies at once, so that autograd's own tensor is freed before the next is made.
  void receive(Replica& replica, const Plan& plan, size_t param) override {
    flat_.load(replica, plan, param);
  }

  void start(Replica& replica, const Plan& plan, size_t bucket, std::span<const size_t> members,
             GradientAverager& averager) override {
    for (const size_t index : members) {
      if (replica.params()[index].snapshot.defined()) continue;
      flat_.load(replica, plan, index);
      flat_.store(replica, index);
    }
    AllReduce::start(replica, plan, bucket, members, averager);
  }

  void release_buffers() override { flat_.release(); }

 private:
  FlatBuckets flat_{/*as_gradients=*/true};
};

class ReduceScatter final : public AllReduce {
 public:
  bool frees_gradients() const override { return true; }

  void open(Replica& replica) override {
    for (const Param& param : replica.params()) {
      const auto& [shard, placeholder] = param.sharding;
      if (shard && !param.dist_grad) shard->open(param.grad(), placeholder);
    }
  }

  void close(Replica& replica, const States& states) override {
    for (size_t i = 0; i < replica.params().size(); ++i) {
      const Param& param = replica.params()[i];
      const auto& [shard, placeholder] = param.sharding;
      if (shard && !param.dist_grad)
        shard->close(param.grad(), placeholder, !states.empty() && has_any(states[i]));
    }
  }
};

}  // namespace

std::unique_ptr<BucketReduction> make_reduce_scatter() {
  return std::make_unique<ReduceScatter>();
}

std::unique_ptr<BucketReduction> make_all_reduce(bool as_views) {
  if (as_views) return std::make_unique<AllReduceInViews>();
  return std::make_unique<AllReduce>();
}

}  // namespace instep
