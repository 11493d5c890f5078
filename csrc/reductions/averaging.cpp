#include "reductions/bucket_reduction.h"
#include "reductions/flat_buckets.h"

namespace instep {
namespace {

class InPlace : public Destination {
 public:
  bool takes_whole_buckets() const override { return false; }
  void replan(const Plan&) override {}
  void receive(Replica&, const Plan&, size_t) override {}

  void start(Replica& replica, const Plan&, size_t, std::span<const size_t> members,
             Means& means) override {
    for (const size_t index : members) {
      const Param& param = replica.params()[index];
      means.add(param.outgoing(), param, index);
    }
    means.start();
  }

  void finish(Replica&, const Plan&, const States&, Waiter&) override {}
};

class InViews final : public InPlace {
 public:
  void replan(const Plan& plan) override { flat_.replan(plan); }

  // At once, so that autograd's own tensor is freed before the next is made.
  void receive(Replica& replica, const Plan& plan, size_t param) override {
    flat_.load(replica, plan, param);
  }

  void start(Replica& replica, const Plan& plan, size_t bucket, std::span<const size_t> members,
             Means& means) override {
    for (const size_t index : members) {
      if (replica.params()[index].snapshot.defined()) continue;
      flat_.load(replica, plan, index);
      flat_.store(replica, index);
    }
    InPlace::start(replica, plan, bucket, members, means);
  }

  void release_buffers() override { flat_.release(); }

 private:
  FlatBuckets flat_{/*as_gradients=*/true};
};

class AtOwners final : public InPlace {
 public:
  bool frees_gradients() const override { return true; }

  void open(Replica& replica) override {
    for (const Param& param : replica.params()) {
      const auto& [shard, stand_in] = param.sharding;
      if (shard && !param.diverted) shard->open(param.grad(), stand_in);
    }
  }

  void close(Replica& replica, const States& states) override {
    for (size_t i = 0; i < replica.params().size(); ++i) {
      const Param& param = replica.params()[i];
      const auto& [shard, stand_in] = param.sharding;
      if (shard && !param.diverted)
        shard->close(param.grad(), stand_in, !states.empty() && has_any(states[i]));
    }
  }
};

}  // namespace

std::unique_ptr<Destination> make_owners_destination() {
  return std::make_unique<AtOwners>();
}

std::unique_ptr<Destination> make_mean_destination(bool as_views) {
  if (as_views) return std::make_unique<InViews>();
  return std::make_unique<InPlace>();
}

}  // namespace instep
