// Moves tensors on an accelerator through the user's process group.
//
// Each load is queued whole on a side stream: pack, collective, wait, unpack. Its buffer is
// allocated and freed under that stream, so the caching allocator hands it to the next load, in
// stream order. The gradients are held until the caller's streams have been ordered after the side
// stream.
//
// It relies on these facts, which hold for ProcessGroupNCCL from torch 2.11 on, and for its
// successors nccl2 and nccl-lazy:
//  - a collective runs on NCCL's own stream, after what the current stream held when it was issued;
//  - its future is completed as soon as it is queued, and Work::wait only orders the current stream
//    after it (unless TORCH_NCCL_BLOCKING_WAIT is set);
//  - issuing it may block the host until the other ranks have issued it too;
//  - the Work keeps its tensors alive at least until that wait, and calls no recordStream;
//  - collectives pair up by the order they were issued in, and by nothing else;
//  - a collective that a peer never issues ends only when the watchdog takes the process down.
// It uses only sums and broadcasts of dense real tensors: no AVG, no coalescing, no sparse or
// complex.
#include <ATen/ops/empty.h>

#include <deque>
#include <mutex>

#include "transport/c10d/factories.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

// For memory that a stream may yet write.
void keep_for_good(std::vector<Load> loads) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::vector<Load>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(loads));
}

at::Tensor buffer_for(const Load& load) {
  if (load.is_in_place()) return flat_view(load.parcels.front().tensor, load.dtype);
  const auto length = static_cast<int64_t>(load.bytes / c10::elementSize(load.dtype));
  at::Tensor flat = at::empty({length}, at::TensorOptions(load.device()).dtype(load.dtype));
  // Padding is summed too, and TORCH_NCCL_NAN_CHECK would stop at a NaN in it.
  return load.has_padding && load.scale ? flat.zero_() : flat;
}

class DeviceTransport final : public Transport {
 public:
  DeviceTransport(std::shared_ptr<Group> group, std::unique_ptr<Accelerator> accelerator,
                  LoadShape shape)
      : group_(std::move(group)), accelerator_(std::move(accelerator)), shape_(shape) {
    shape_.pads = true;
  }

  bool is_private(c10::Device) const override { return false; }

  void start_mean(std::vector<Parcel> parcels, const Shares& shares, at::ScalarType wire) override {
    enqueue(loads_of_mean(std::move(parcels), shares.of(group_->rank()), wire, shape_));
  }

  void start_broadcast(std::vector<Parcel> parcels, int root) override {
    enqueue(loads_of_broadcast(std::move(parcels), root, shape_));
  }

  // A backend that makes the host wait, as Gloo does, gets its loads only when waiting is allowed.
  void poll() override {
    while (!queued_.empty() && !failure_ && group_->is_stream_ordered(queued_.front().device())) {
      issue([this](Pending& pending) { failure_ = pending.failure(); });
    }
  }

  bool has_read_all() const override { return queued_.empty(); }

  void read_all(Waiter& waiter) override {
    if (failure_) waiter.failed(*failure_);
    while (!queued_.empty()) issue([&](Pending& pending) { pending.wait(waiter); });
  }

  void finish(Waiter& waiter) override {
    read_all(waiter);
    accelerator_->rejoin();
    issued_.clear();
  }

  void drain(Waiter& waiter) override {
    read_all(waiter);
    accelerator_->drain(waiter);
    finish(waiter);
  }

  bool becomes_idle(Seconds limit) const override { return accelerator_->becomes_idle(limit); }

  // The side stream may never move again, so the user's streams are not made to wait for it.
  bool abandon() override {
    queued_.clear();
    if (issued_.empty()) return true;
    keep_for_good(std::exchange(issued_, {}));
    return false;
  }

  std::optional<int64_t> take_suspect() override { return accelerator_->take_suspect(); }

 private:
  void enqueue(std::vector<Load> loads) { std::ranges::move(loads, std::back_inserter(queued_)); }

  void issue(const std::function<void(Pending&)>& wait) {
    const Load& load = issued_.emplace_back(std::move(queued_.front()));
    queued_.pop_front();
    accelerator_->aside(load.device(), [&] {
      const at::Tensor flat = buffer_for(load);
      const int rank = group_->rank();
      if (load.is_read_by(rank) && (load.scale || !load.is_in_place())) {
        accelerator_->pack(load.parcels, load.scale, flat);
      }
      wait(*load.issue(*group_, flat));
      if (load.is_written_by(rank) && !load.is_in_place()) accelerator_->unpack(flat, load.parcels);
    });
  }

  const std::shared_ptr<Group> group_;
  const std::unique_ptr<Accelerator> accelerator_;
  LoadShape shape_;

  std::deque<Load> queued_;
  std::vector<Load> issued_;
  std::optional<std::string> failure_;
};

}  // namespace

std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<Accelerator> accelerator,
                                                 LoadShape shape) {
  return std::make_unique<DeviceTransport>(std::move(group), std::move(accelerator), shape);
}

}  // namespace instep
