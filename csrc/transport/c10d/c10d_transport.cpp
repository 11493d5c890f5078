#include <ATen/ops/empty.h>

#include <algorithm>

#include "transport/c10d/batch_transport.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

struct IssuedBatch : Batch {
  at::Tensor buffer;  // from the pool, if packed
  at::Tensor flat;
  std::unique_ptr<Work> work;
};

class C10dTransport final : public BatchTransport {
 public:
  C10dTransport(std::shared_ptr<Group> group, BatchShape shape, size_t buffers)
      : BatchTransport(std::move(group), shape), free_(buffers) {}

  void poll() override {
    // On a shared group, the moment when a batch is issued must not depend on when a buffer comes
    // free.
    while (group_->is_private() && !issued_.empty() && issued_.front().work->is_done()) {
      if (issued_.front().work->failure()) return;
      retire();
    }
    issue();
  }

  void read_all(Waiter& waiter) override {
    for (issue(); !queued_.empty();) complete(completed_ + 1, waiter, true);
  }

  bool abandon() override {
    const bool settled = std::ranges::all_of(
        issued_, [](const IssuedBatch& batch) { return batch.work->is_done(); });
    queued_.clear();
    issued_.clear();
    return settled;
  }

  std::optional<int64_t> take_non_finite() override {
    return std::exchange(non_finite_, std::nullopt);
  }

 protected:
  void complete(uint64_t number, Waiter& waiter, bool /*on_host*/) override {
    if (completed_ >= number) return;
    for (issue(); completed_ < number; issue()) {
      issued_.front().work->wait(waiter);
      retire();
    }
  }

 private:
  void issue() {
    for (; !queued_.empty() && (queued_.front().is_in_place() || !free_.empty());
         queued_.pop_front()) {
      IssuedBatch batch{std::move(queued_.front())};
      if (!batch.is_in_place()) batch.buffer = take_buffer(static_cast<int64_t>(batch.bytes));
      batch.flat = flat_view(
          batch.is_in_place() ? batch.refs.front().tensor : batch.buffer.narrow(0, 0, batch.bytes),
          batch.dtype);
      if (batch.is_read_by(group_->rank())) {
        const auto non_finite = kHostPacker.pack(batch.refs, batch.scale, batch.flat);
        if (!non_finite_) non_finite_ = non_finite;
      }
      batch.work = batch.issue(*group_, batch.flat);
      issued_.push_back(std::move(batch));
    }
  }

  at::Tensor take_buffer(int64_t bytes) {
    at::Tensor buffer = std::move(free_.back());
    free_.pop_back();
    if (!buffer.defined() || buffer.numel() < bytes) buffer = at::empty({bytes}, at::kByte);
    return buffer;
  }

  void retire() {
    IssuedBatch& batch = issued_.front();
    if (batch.buffer.defined()) {
      if (batch.is_written_by(group_->rank())) kHostPacker.unpack(batch.flat, batch.refs);
      free_.push_back(std::move(batch.buffer));
    }
    issued_.pop_front();
    ++completed_;
  }

  std::vector<at::Tensor> free_;  // undefined until first used
  std::deque<IssuedBatch> issued_;
  std::optional<int64_t> non_finite_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group, BatchShape shape,
                                               size_t buffers) {
  return std::make_unique<C10dTransport>(std::move(group), shape, buffers);
}

}  // namespace instep
