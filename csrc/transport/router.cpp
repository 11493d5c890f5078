#include "transport/transport.h"

namespace instep {
namespace {

class Router final : public Transport {
 public:
  Router(std::unique_ptr<Transport> cpu, std::unique_ptr<Transport> accelerator)
      : cpu_(std::move(cpu)), accelerator_(std::move(accelerator)) {}

  bool is_private(c10::Device device) const override { return pick(device).is_private(device); }

  void start_mean(std::vector<TensorRef> refs, const Weights& weights,
                  at::ScalarType wire) override {
    Transport& transport = pick(refs.front().tensor.device());
    transport.start_mean(std::move(refs), weights, wire);
  }

  void start_broadcast(std::vector<TensorRef> refs, int root) override {
    Transport& transport = pick(refs.front().tensor.device());
    transport.start_broadcast(std::move(refs), root);
  }

  void poll() override {
    accelerator_->poll();
    cpu_->poll();
  }

  bool has_read_all() const override {
    return accelerator_->has_read_all() && cpu_->has_read_all();
  }

  void read_all(Waiter& waiter) override {
    accelerator_->read_all(waiter);
    cpu_->read_all(waiter);
  }

  void finish(Waiter& waiter) override {
    accelerator_->finish(waiter);
    cpu_->finish(waiter);
  }

  void drain(Waiter& waiter) override {
    accelerator_->read_all(waiter);
    cpu_->drain(waiter);
    accelerator_->drain(waiter);
  }

  bool becomes_idle(Seconds limit) const override { return accelerator_->becomes_idle(limit); }

  bool abandon() override {
    const bool settled = accelerator_->abandon();
    return cpu_->abandon() && settled;
  }

  std::optional<int64_t> take_non_finite() override {
    const auto earlier = accelerator_->take_non_finite();
    const auto latest = cpu_->take_non_finite();
    return earlier ? earlier : latest;
  }

 private:
  Transport& pick(c10::Device device) const { return device.is_cpu() ? *cpu_ : *accelerator_; }

  const std::unique_ptr<Transport> cpu_;
  const std::unique_ptr<Transport> accelerator_;
};

}  // namespace

std::unique_ptr<Transport> route_by_device(std::unique_ptr<Transport> cpu,
                                           std::unique_ptr<Transport> accelerator) {
  return std::make_unique<Router>(std::move(cpu), std::move(accelerator));
}

}  // namespace instep
