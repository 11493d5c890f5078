#include "transport/shm/host_transport.h"

namespace instep {
namespace {

class HostTransport final : public Transport {
 public:
  HostTransport(std::unique_ptr<Executor> executor, int rank, int size)
      : rank_(rank), size_(size), executor_(std::move(executor)) {}

  bool is_private(c10::Device) const override { return true; }

  void start_mean(std::vector<TensorRef> refs, const Weights& weights,
                  at::ScalarType wire) override {
    ReduceSpec mean{number_of(wire).value(), Op::kSum, weights, refs.front().tag >= 0};
    if (refs.front().owner == kEverybody) {
      return executor_->start(CollectiveOp::all_reduce(hold(std::move(refs)), std::move(mean)));
    }
    std::vector<size_t> rank_bytes(size_);
    for (const TensorRef& ref : refs) rank_bytes[ref.owner] += ref.tensor.nbytes();
    IoVec source = hold(std::move(refs));
    IoVec target = only_part_of(source, rank_bytes, rank_);
    executor_->start({std::move(source), std::move(target), std::move(rank_bytes), std::move(mean),
                      /*is_reduce_scatter=*/true});
  }

  void start_broadcast(std::vector<TensorRef> refs, int root) override {
    executor_->start(CollectiveOp::broadcast(hold(std::move(refs)), root, rank_, size_));
  }

  void poll() override { executor_->poll(); }
  bool has_read_all() const override { return held_.empty(); }
  void read_all(Waiter& waiter) override { finish(waiter); }

  void finish(Waiter& waiter) override {
    const auto non_finite = executor_->finish(waiter);
    if (!non_finite_) non_finite_ = non_finite;
    held_.clear();
  }

  bool abandon() override {
    executor_->abandon();
    held_.clear();
    return true;
  }

  std::optional<int64_t> take_non_finite() override {
    return std::exchange(non_finite_, std::nullopt);
  }

 private:
  IoVec hold(std::vector<TensorRef> refs) {
    IoVec iovec;
    iovec.reserve(refs.size());
    for (const auto& [tensor, tag, owner] : refs) {
      iovec.append({static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), tag});
    }
    held_.push_back(std::move(refs));
    return iovec;
  }

  const int rank_;
  const int size_;
  std::vector<std::vector<TensorRef>> held_;  // outlives the executor's worker
  std::optional<int64_t> non_finite_;
  const std::unique_ptr<Executor> executor_;
};

}  // namespace

std::unique_ptr<Transport> make_host_transport(std::unique_ptr<Executor> executor, int rank,
                                               int size) {
  return std::make_unique<HostTransport>(std::move(executor), rank, size);
}

}  // namespace instep
