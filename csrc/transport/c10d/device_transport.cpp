// Moves tensors on an accelerator through the user's process group.
//
// Each batch is queued whole on a communication stream: pack, collective, wait, unpack. Its buffer
// is allocated and freed under that stream, so the caching allocator hands it to the next batch, in
// stream order. The gradients are held until the caller's streams have been ordered after the
// communication stream.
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

#include <mutex>

#include "transport/c10d/batch_transport.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

// Leaks the batches on purpose, since a stream may yet write to their memory.
void keep_for_good(std::vector<Batch> batches) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::vector<Batch>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(batches));
}

at::Tensor buffer_for(const Batch& batch) {
  if (batch.is_in_place()) return flat_view(batch.refs.front().tensor, batch.dtype);
  const auto length = static_cast<int64_t>(batch.bytes / c10::elementSize(batch.dtype));
  at::Tensor flat = at::empty({length}, at::TensorOptions(batch.device()).dtype(batch.dtype));
  // Padding is summed too, and TORCH_NCCL_NAN_CHECK would stop at a NaN in it.
  return batch.has_padding && batch.scale ? flat.zero_() : flat;
}

class DeviceTransport final : public BatchTransport {
 public:
  DeviceTransport(std::shared_ptr<Group> group, std::unique_ptr<DeviceOps> device_ops,
                  BatchShape shape)
      : BatchTransport(std::move(group), {shape.in_place_bytes, shape.buffer_bytes, true}),
        device_ops_(std::move(device_ops)) {}

  // A backend that makes the host wait, as Gloo does, gets its batches only when waiting is
  // allowed.
  void poll() override {
    while (!queued_.empty() && !failure_ && group_->is_stream_ordered(queued_.front().device())) {
      issue([this](Work& work) { failure_ = work.failure(); });
    }
  }

  void read_all(Waiter& waiter) override {
    issue_through(completed_ + issued_.size() + queued_.size(), waiter);
  }

  bool becomes_idle(Seconds limit) const override { return device_ops_->becomes_idle(limit); }

  // The communication stream may never move again, so the user's streams are not made to wait for
  // it.
  bool abandon() override {
    queued_.clear();
    if (issued_.empty()) return true;
    keep_for_good(std::exchange(issued_, {}));
    return false;
  }

  std::optional<int64_t> take_non_finite() override { return device_ops_->take_non_finite(); }

 protected:
  // It waits for the communication stream, and so for any later batches that are on it already.
  void complete(uint64_t number, Waiter& waiter, bool on_host) override {
    if (completed_ >= number) return;
    issue_through(number, waiter);
    if (on_host) device_ops_->drain(waiter);
    device_ops_->wait_comm_stream();
    completed_ += std::exchange(issued_, {}).size();
  }

 private:
  void issue_through(uint64_t number, Waiter& waiter) {
    if (failure_) waiter.failed(*failure_);
    while (completed_ + issued_.size() < number) issue([&](Work& work) { work.wait(waiter); });
  }

  void issue(const std::function<void(Work&)>& wait) {
    const Batch& batch = issued_.emplace_back(std::move(queued_.front()));
    queued_.pop_front();
    device_ops_->on_comm_stream(batch.device(), [&] {
      const at::Tensor flat = buffer_for(batch);
      const int rank = group_->rank();
      if (batch.is_read_by(rank) && (batch.scale || !batch.is_in_place())) {
        device_ops_->pack(batch.refs, batch.scale, flat);
      }
      wait(*batch.issue(*group_, flat));
      if (batch.is_written_by(rank) && !batch.is_in_place()) device_ops_->unpack(flat, batch.refs);
    });
  }

  const std::unique_ptr<DeviceOps> device_ops_;
  std::vector<Batch> issued_;
  std::optional<std::string> failure_;
};

}  // namespace

std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<DeviceOps> device_ops,
                                                 BatchShape shape) {
  return std::make_unique<DeviceTransport>(std::move(group), std::move(device_ops), shape);
}

}  // namespace instep
