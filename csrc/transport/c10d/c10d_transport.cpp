#include <ATen/ops/empty.h>

#include <algorithm>
#include <deque>

#include "transport/c10d/factories.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

struct Issued : Load {
  at::Tensor buffer;  // from the pool, if packed
  at::Tensor flat;
  std::unique_ptr<Pending> pending;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(std::shared_ptr<Group> group, LoadShape shape, size_t buffers)
      : group_(std::move(group)), shape_(shape), free_(buffers) {}

  bool is_private(c10::Device) const override { return group_->is_private(); }

  void start_mean(std::vector<Parcel> parcels, const Shares& shares, at::ScalarType wire) override {
    enqueue(loads_of_mean(std::move(parcels), shares.of(group_->rank()), wire, shape_));
  }

  void start_broadcast(std::vector<Parcel> parcels, int root) override {
    enqueue(loads_of_broadcast(std::move(parcels), root, shape_));
  }

  void poll() override {
    // On a group that is shared, when a load is issued must not depend on when a buffer comes free.
    while (group_->is_private() && !issued_.empty() && issued_.front().pending->is_done()) {
      if (issued_.front().pending->failure()) return;
      retire();
    }
    issue();
  }

  bool has_read_all() const override { return queued_.empty(); }

  void read_all(Waiter& waiter) override {
    for (issue(); !queued_.empty(); issue()) {
      issued_.front().pending->wait(waiter);
      retire();
    }
  }

  void finish(Waiter& waiter) override {
    read_all(waiter);
    while (!issued_.empty()) {
      issued_.front().pending->wait(waiter);
      retire();
    }
  }

  bool abandon() override {
    const bool settled =
        std::ranges::all_of(issued_, [](const Issued& load) { return load.pending->is_done(); });
    queued_.clear();
    issued_.clear();
    return settled;
  }

  std::optional<int64_t> take_suspect() override { return std::exchange(suspect_, std::nullopt); }

 private:
  void enqueue(std::vector<Load> loads) { std::ranges::move(loads, std::back_inserter(queued_)); }

  void issue() {
    for (; !queued_.empty() && (queued_.front().is_in_place() || !free_.empty());
         queued_.pop_front()) {
      Issued load{std::move(queued_.front())};
      if (!load.is_in_place()) load.buffer = take_buffer(static_cast<int64_t>(load.bytes));
      load.flat = flat_view(
          load.is_in_place() ? load.parcels.front().tensor : load.buffer.narrow(0, 0, load.bytes),
          load.dtype);
      if (load.is_read_by(group_->rank())) {
        const auto suspect = kHostPacker.pack(load.parcels, load.scale, load.flat);
        if (!suspect_) suspect_ = suspect;
      }
      load.pending = load.issue(*group_, load.flat);
      issued_.push_back(std::move(load));
    }
  }

  at::Tensor take_buffer(int64_t bytes) {
    at::Tensor buffer = std::move(free_.back());
    free_.pop_back();
    if (!buffer.defined() || buffer.numel() < bytes) buffer = at::empty({bytes}, at::kByte);
    return buffer;
  }

  void retire() {
    Issued& load = issued_.front();
    if (load.buffer.defined()) {
      if (load.is_written_by(group_->rank())) kHostPacker.unpack(load.flat, load.parcels);
      free_.push_back(std::move(load.buffer));
    }
    issued_.pop_front();
  }

  const std::shared_ptr<Group> group_;
  const LoadShape shape_;

  std::vector<at::Tensor> free_;  // undefined until first used
  std::deque<Load> queued_;
  std::deque<Issued> issued_;
  std::optional<int64_t> suspect_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group, LoadShape shape,
                                               size_t buffers) {
  return std::make_unique<C10dTransport>(std::move(group), shape, buffers);
}

}  // namespace instep
