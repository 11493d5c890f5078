// Moves tensors on an accelerator through the user's process group.
//
// A communication stream packs and unpacks. It waits for a call only after it has packed the next,
// so that the backend runs its calls back to back:
//
//   communication stream   pack 1   pack 2      unpack 1, pack 3   unpack 2 ...
//   backend's stream                call 1 ...  call 2 ..........  call 3 ...
//
// Buffers are allocated and freed under the communication stream, so the caching allocator hands
// them on in stream order, and two exist at a time. The gradients are held until the caller's
// streams have been ordered after the communication stream.
//
// It relies on these facts, which hold for ProcessGroupNCCL from torch 2.11 on, and for its
// successors nccl2 and nccl-lazy:
//  - a collective runs on NCCL's own stream, after what the current stream held when it was issued;
//  - its future is completed as soon as it is queued, and Work::wait only orders the current stream
//    after it (unless TORCH_NCCL_BLOCKING_WAIT is set);
//  - issuing it may block the host until the other ranks have issued it too;
//  - the Work keeps its tensors alive at least until that wait, and calls no recordStream;
//  - collectives pair up by the order they were issued in, and by nothing else;
//  - a reduce-scatter's output, and an all-gather's input, may be this rank's row of the other;
//  - a collective that a peer never issues ends only when the watchdog takes the process down.
// It uses only sums and copies of dense real tensors: no AVG, no sparse or complex.
#include <ATen/ops/empty.h>

#include <deque>
#include <mutex>

#include "transport/c10d/transports.h"

namespace instep {
namespace {

struct IssuedCall : DeviceCall {
  at::Tensor buffer;           // until it has been unpacked
  std::unique_ptr<Work> work;  // until the communication stream has waited for it
};

// Leaks the calls on purpose, since a stream may yet write to their memory.
void keep_for_good(std::deque<IssuedCall> calls) {
  static std::mutex mutex;
  static auto* const kept = new std::deque<std::deque<IssuedCall>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(calls));
}

// A Handle's number is that of its last call.
class DeviceTransport final : public Transport {
 public:
  DeviceTransport(std::shared_ptr<Group> group, std::unique_ptr<DeviceOps> device_ops,
                  CallLimits limits)
      : group_(std::move(group)), device_ops_(std::move(device_ops)), limits_(limits) {}

  Handle all_reduce(TensorRefs refs, const Weights& weights, at::ScalarType wire) override {
    return queue(planner_for(refs.front()).all_reduce(refs, weights.of(group_->rank()), wire));
  }
  // It packs on the caller's stream, because the allocator could not reuse what another stream
  // reads until the host had seen that stream pass.
  Handle all_reduce_into(const at::Tensor& flat, const Pieces& pieces,
                         const Weights& weights) override {
    device_ops_->pack(pieces, weights.of(group_->rank()), flat);
    DeviceCalls calls(1);
    calls[0].dtype = flat.scalar_type();
    calls[0].device = flat.device();
    calls[0].in_place = end_to_end({TensorRef{flat}});
    return queue(std::move(calls));
  }
  Handle reduce_scatter(Shards shards, const Weights& weights, at::ScalarType wire) override {
    const double share = weights.of(group_->rank());
    return queue(planner_for(shards.front()).reduce_scatter(shards, share, wire));
  }
  Handle all_gather(Shards shards) override {
    return queue(planner_for(shards.front()).all_gather(shards));
  }
  Handle broadcast(TensorRefs refs, int root) override {
    return queue(planner_for(refs.front()).broadcast(refs, root));
  }

  bool is_private() const override { return group_->is_private(); }
  bool has_read_all() const override { return queued_.empty(); }

  // A backend that makes the host wait, as Gloo does, gets its calls only when waiting is allowed.
  void poll() override {
    while (!queued_.empty() && !failure_ && group_->is_stream_ordered(queued_.front().device)) {
      issue(note_failure());
    }
  }

  void read_all(Waiter& waiter) override { issue_through(calls_, waiter); }

  bool becomes_idle(Seconds limit) override {
    order_after_last();
    return device_ops_->becomes_idle(limit);
  }

  // The communication stream may never move again, so the user's streams are not made to wait for
  // it.
  bool abandon() override {
    queued_.clear();
    if (issued_.empty()) return true;
    order_after_last();
    keep_for_good(std::exchange(issued_, {}));
    return false;
  }

  std::optional<int64_t> take_non_finite() override { return device_ops_->take_non_finite(); }

 protected:
  uint64_t completed() const override { return completed_; }

  // It waits for the communication stream, and so for any later calls that have been issued.
  void complete(uint64_t number, Waiter& waiter, bool on_host) override {
    if (completed_ >= number) return;
    issue_through(number, waiter);
    finish(issued_.back(), [&](Work& work) { work.wait(waiter); });
    if (on_host) device_ops_->drain(waiter);
    device_ops_->wait_comm_stream();
    completed_ += std::exchange(issued_, {}).size();
  }

 private:
  using Wait = std::function<void(Work&)>;

  CallPlanner planner_for(const TensorRef& ref) const {
    return {limits_, group_->rank(), group_->size(),
            group_->is_stream_ordered(ref.tensor.device())};
  }

  Handle queue(DeviceCalls calls) {
    calls_ += calls.size();
    std::ranges::move(calls, std::back_inserter(queued_));
    return {*this, calls_};
  }

  Wait note_failure() {
    return [this](Work& work) {
      if (auto failure = work.failure()) failure_ = std::move(failure);
    };
  }

  void issue_through(uint64_t number, Waiter& waiter) {
    if (failure_) waiter.failed(*failure_);
    while (completed_ + issued_.size() < number) issue([&](Work& work) { work.wait(waiter); });
  }

  void issue(const Wait& wait) {
    IssuedCall& call = issued_.emplace_back(IssuedCall{std::move(queued_.front())});
    queued_.pop_front();
    device_ops_->wait_for_inputs(call.device);
    device_ops_->on_comm_stream(call.device, [&] { call.work = start(call, prepare(call)); });
    if (issued_.size() > 1) finish(issued_[issued_.size() - 2], wait);
    if (!group_->is_stream_ordered(call.device)) finish(call, wait);
  }

  // Packs and scales. Returns the tensors for the backend.
  std::vector<at::Tensor> prepare(IssuedCall& call) {
    std::vector<at::Tensor> tensors;
    for (const Piece& piece : call.in_place) tensors.push_back(piece.view(call.dtype));
    if (call.scale && !tensors.empty()) device_ops_->scale(call.in_place, *call.scale);
    if (call.buffer_length == 0) return tensors;
    call.buffer = at::empty({call.buffer_length}, at::TensorOptions(call.device).dtype(call.dtype));
    // Padding is summed too, and TORCH_NCCL_NAN_CHECK would stop at a NaN in it.
    if (call.has_padding && call.scale) call.buffer.zero_();
    if (!call.packed.empty()) device_ops_->pack(call.packed, call.scale, call.buffer);
    tensors.push_back(call.buffer);
    return tensors;
  }

  std::unique_ptr<Work> start(const DeviceCall& call, const std::vector<at::Tensor>& tensors) {
    switch (call.kind) {
      case DeviceCall::Kind::kAllReduce:
        return tensors.size() == 1 ? group_->reduce(tensors[0], Op::kSum) : group_->sum(tensors);
      case DeviceCall::Kind::kReduce:
        return group_->sum_at(tensors[0], call.root);
      case DeviceCall::Kind::kReduceScatter:
        return group_->sum_rows(tensors);
      case DeviceCall::Kind::kAllGather:
        return group_->gather_rows(tensors);
      case DeviceCall::Kind::kBroadcast:
        break;
    }
    return group_->broadcast(tensors[0], call.root);
  }

  void finish(IssuedCall& call, const Wait& wait) {
    if (!call.work) return;
    device_ops_->on_comm_stream(call.device, [&] {
      wait(*call.work);
      if (!call.unpacked.empty()) device_ops_->unpack(call.buffer, call.unpacked);
      call.work.reset();
      call.buffer.reset();
    });
  }

  // So that the communication stream is idle only if the backend's is. The host does not wait.
  void order_after_last() {
    if (issued_.empty()) return;
    IssuedCall& call = issued_.back();
    if (!call.work || !group_->is_stream_ordered(call.device)) return;
    device_ops_->on_comm_stream(call.device, [&] { note_failure()(*call.work); });
  }

  const std::shared_ptr<Group> group_;
  const std::unique_ptr<DeviceOps> device_ops_;
  const CallLimits limits_;
  std::deque<DeviceCall> queued_;
  std::deque<IssuedCall> issued_;
  uint64_t calls_ = 0;
  uint64_t completed_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace

std::unique_ptr<Transport> make_device_transport(std::shared_ptr<Group> group,
                                                 std::unique_ptr<DeviceOps> device_ops,
                                                 CallLimits limits) {
  return std::make_unique<DeviceTransport>(std::move(group), std::move(device_ops), limits);
}

}  // namespace instep
