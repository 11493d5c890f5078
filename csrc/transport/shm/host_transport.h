#pragma once

#include <deque>

#include "transport/shm/executor.h"
#include "transport/transport.h"

namespace instep {

// The Transport for CPU tensors on an Algorithm. See Executor for `use_worker`.
class HostTransport final : public Transport {
 public:
  HostTransport(std::unique_ptr<Algorithm> algorithm, bool use_worker, int rank, int size)
      : rank_(rank), size_(size), executor_(std::move(algorithm), use_worker) {}

  Handle all_reduce(TensorRefs refs, const Weights& weights, at::ScalarType wire) override;
  Handle reduce_scatter(Shards shards, const Weights& weights, at::ScalarType wire) override;
  Handle all_gather(Shards shards) override;
  Handle broadcast(TensorRefs refs, int root) override;
  // Any collective, with any operation and not only in place, on memory that the caller keeps.
  Handle start(CollectiveOp collective) { return {*this, executor_.start(std::move(collective))}; }

  bool is_private() const override { return true; }
  void poll() override;
  bool has_read_all() const override { return completed() == executor_.started(); }
  void read_all(Waiter& waiter) override { complete(executor_.started(), waiter, true); }
  std::optional<int64_t> take_non_finite() override { return executor_.take_non_finite(); }
  bool abandon() override;

 protected:
  uint64_t completed() const override { return executor_.completed(); }
  void complete(uint64_t number, Waiter& waiter, bool on_host) override;

 private:
  Handle start_holding(CollectiveOp collective, TensorRefs refs);
  void release_completed();

  const int rank_;
  const int size_;
  // With the number of the collective that needs them. They outlive the executor's worker.
  std::deque<std::pair<uint64_t, TensorRefs>> held_;
  Executor executor_;
};

}  // namespace instep
