// The ways to reduce a bucket.
#pragma once

#include "reducer/step.h"

namespace instep {

// The weighted mean, on the communicator's transports.
//
// On a shared backend a peer may wait for a bucket at any time: a kernel's first launch is enough
// to make a host wait for its whole device. So there only the plan's early buckets start during
// backward, and every rank owes all of them, used or not, before it waits for the End round.
class AllReduce : public BucketReduction {
 public:
  bool checks_order() const override { return true; }
  Hold agree(Step& step, Hold hold) override;
  void receive(Step& step, size_t param) override;
  size_t launch_limit(const Step& step) const override;
  void launch(Step& step, std::span<const size_t> members) override;
  void add(Step& step, at::Tensor& gradient, size_t param) override;
  void close(Step& step, bool failed) override;
  void finish(Step& step) override;
  void end(Step&) override { maybe_unused_.clear(); }

 protected:
  virtual size_t buckets_owed(Step& step) const;
  // Before an owed bucket starts. `has_gaps` says that this rank lacks some of its gradients.
  virtual void prepare_owed(Step& step, bool has_gaps, bool failed);
  // After the last one has started.
  virtual void flush(Step& step) { step.comm().transports().read_all(step.comm().watchdog()); }

 private:
  void send_owed_buckets(Step& step, size_t owed, bool failed);

  // What `.grad` was, for the parameters that were sent in case another rank had used them.
  std::map<size_t, at::Tensor> maybe_unused_;
};

// With `as_views`, gradients become views of one buffer per bucket.
std::unique_ptr<BucketReduction> make_all_reduce(bool as_views);

// A parameter that has a GradShard keeps only this rank's shard of the mean (ZeRO-2). There is one
// Sharding for each parameter. Backward waits for its buckets after every `backpressure_bytes`.
std::unique_ptr<BucketReduction> make_reduce_scatter(std::vector<Sharding> shardings,
                                                     size_t backpressure_bytes);

// What a communication hook is given: the parts of torch's GradBucket.
struct HookBucket {
  size_t index = 0;
  size_t count = 0;
  at::Tensor buffer;  // flat, or the sparse gradient of its only parameter
  std::vector<at::Tensor> params;
};

class CommHook {
 public:
  virtual ~CommHook() = default;
  virtual void start(const HookBucket& bucket) = 0;
  // The result for the oldest bucket not yet taken, or nothing if it is not there within `limit`.
  virtual std::optional<at::Tensor> take(Seconds limit) = 0;
};

// Every bucket goes to the hook whole, once in every step, used or not.
std::unique_ptr<BucketReduction> make_hook_reduction(std::shared_ptr<CommHook> hook, bool as_views);

}  // namespace instep
