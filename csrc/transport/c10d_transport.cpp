#include <ATen/ops/empty.h>

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "transport/c10d.h"
#include "transport/packing.h"

namespace instep {
namespace {

// What one collective carries: a large tensor in place, or small ones packed.
struct Load {
  std::vector<Parcel> parcels;
  size_t bytes = 0;
  std::optional<double> scale;  // a mean with this share, or else a broadcast from `root`
  int root = 0;

  at::Tensor buffer;  // from the pool, if packed
  at::Tensor flat;
  std::unique_ptr<Pending> pending;

  c10::Device device() const { return parcels.front().tensor.device(); }
  const Packer& packer() const { return device().is_cpu() ? kHostPacker : kAtenPacker; }
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(std::shared_ptr<Group> group, PoolShape shape)
      : group_(std::move(group)), shape_(shape) {}

  bool is_private(c10::Device) const override { return group_->is_private(); }

  void start_mean(std::vector<Parcel> parcels, const Shares& shares) override {
    // Scaling comes before the sum, so that 16-bit numbers do not overflow.
    enqueue(std::move(parcels), shares.of(group_->rank()), 0);
  }

  void start_broadcast(std::vector<Parcel> parcels, int root) override {
    enqueue(std::move(parcels), std::nullopt, root);
  }

  void poll() override {
    // Retiring a load on an accelerator would hold up the stream that backward runs on.
    while (!issued_.empty() && issued_.front().device().is_cpu() &&
           issued_.front().pending->is_done()) {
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
        std::ranges::all_of(issued_, [](const Load& load) { return load.pending->is_done(); });
    queued_.clear();
    issued_.clear();
    return settled;
  }

  std::optional<int64_t> take_suspect() override { return std::exchange(suspect_, std::nullopt); }

 private:
  struct Pool {
    std::vector<at::Tensor> free;
    size_t lent = 0;
  };

  // Depends on sizes alone, so that all ranks cut an exchange into the same loads.
  void enqueue(std::vector<Parcel> parcels, std::optional<double> scale, int root) {
    Load small;
    const auto send = [&](Load& load) {
      load.scale = scale;
      load.root = root;
      if (load.bytes > 0) queued_.push_back(std::move(load));
      load = {};
    };
    for (Parcel& parcel : parcels) {
      const size_t bytes = parcel.tensor.nbytes();
      if (bytes == 0) continue;
      Load large;
      const bool in_place = bytes >= shape_.in_place_bytes;
      if (!in_place && small.bytes + bytes > shape_.buffer_bytes) send(small);
      Load& load = in_place ? large : small;
      load.parcels.push_back(std::move(parcel));
      load.bytes += bytes;
      send(large);
    }
    send(small);
  }

  void issue() {
    while (!queued_.empty()) {
      Load& load = queued_.front();
      const at::Tensor& first = load.parcels.front().tensor;
      // NCCL has no complex numbers, and bytes broadcast every dtype.
      const at::ScalarType dtype =
          load.scale ? c10::toRealValueType(first.scalar_type()) : at::kByte;
      if (load.parcels.size() == 1) {
        load.flat = flat_view(first, dtype);
      } else if (borrow_buffer(load)) {
        load.flat = flat_view(load.buffer.narrow(0, 0, static_cast<int64_t>(load.bytes)), dtype);
      } else {
        return;
      }
      if (load.scale || load.root == group_->rank()) {
        const auto suspect = load.packer().pack(load.parcels, load.scale, load.flat);
        if (!suspect_) suspect_ = suspect;
      }
      load.pending = load.scale ? group_->reduce(load.flat, Op::kSum)
                                : group_->broadcast(load.flat, load.root);
      issued_.push_back(std::move(load));
      queued_.pop_front();
    }
  }

  bool borrow_buffer(Load& load) {
    Pool& pool = pools_[load.device()];
    if (pool.lent == shape_.buffers) return false;
    ++pool.lent;
    if (!pool.free.empty()) {
      load.buffer = std::move(pool.free.back());
      pool.free.pop_back();
    }
    if (!load.buffer.defined() || load.buffer.nbytes() < load.bytes) {
      load.buffer = at::empty({static_cast<int64_t>(load.bytes)},
                              at::TensorOptions(load.device()).dtype(at::kByte));
    }
    return true;
  }

  void retire() {
    Load& load = issued_.front();
    if (load.buffer.defined()) {
      load.packer().unpack(load.flat, load.parcels);
      Pool& pool = pools_[load.device()];
      pool.free.push_back(std::move(load.buffer));
      --pool.lent;
    }
    issued_.pop_front();
  }

  const std::shared_ptr<Group> group_;
  const PoolShape shape_;

  std::unordered_map<c10::Device, Pool> pools_;
  std::deque<Load> queued_;
  std::deque<Load> issued_;
  std::optional<int64_t> suspect_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group, PoolShape pool) {
  return std::make_unique<C10dTransport>(std::move(group), pool);
}

}  // namespace instep
