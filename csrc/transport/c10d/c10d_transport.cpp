#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "transport/c10d/transports.h"
#include "transport/shm/tensor_spans.h"

namespace instep {
namespace {

// Small enough that the check leaves the data in cache for the scaling.
constexpr size_t kBlockBytes = size_t{32} << 10;

// What one call of c10d carries.
struct Batch {
  std::function<std::unique_ptr<Work>(const at::Tensor& flat, const RankBytes&)> issue;
  at::ScalarType dtype = at::kByte;
  std::optional<double> scale;  // of a sum; 0 gives zeros, whatever the values

  IoVec source;  // gaps are neither read nor written
  IoVec target;
  RankBytes rank_bytes;  // of a reduce-scatter or all-gather
  std::shared_ptr<const void> tensors;
  bool is_in_place = false;

  at::Tensor buffer;  // from the pool, unless in place
  at::Tensor flat;
  std::unique_ptr<Work> work;
};

// Returns false if it `looks` and finds a value that is not finite.
bool scale_finite(Number number, const Span& from, double scale, std::byte* to, bool looks) {
  bool finite = true;
  for (size_t at = 0; at < from.bytes; at += kBlockBytes) {
    const size_t block = std::min(kBlockBytes, from.bytes - at);
    if (looks) finite &= kernels().copy_finite(number, from.data + at, nullptr, block);
    const Term term{from.data + at, scale};
    kernels().combine({number, Op::kSum, &term, 1, 1, to + at, nullptr, block});
  }
  return finite;
}

// A Handle's number is that of its last batch.
class C10dTransport final : public Transport {
 public:
  C10dTransport(std::shared_ptr<Group> group, BatchLimits limits)
      : group_(std::move(group)), limits_(limits), free_(limits.buffers) {}

  Handle all_reduce(TensorRefs refs, const Weights& weights, at::ScalarType wire) override {
    const at::ScalarType dtype = c10::toRealValueType(wire);
    const bool has_mean = group_->has_mean(dtype);
    const auto issue = [this, has_mean, weights](const at::Tensor& flat, const RankBytes&) {
      return has_mean ? group_->mean(flat, weights) : group_->reduce(flat, Op::kSum);
    };
    return cut(std::move(refs), issue, dtype, scale_for(weights, has_mean), std::nullopt);
  }

  Handle broadcast(TensorRefs refs, int root) override {
    const auto issue = [this, root](const at::Tensor& flat, const RankBytes&) {
      return group_->broadcast(flat, root);
    };
    return cut(std::move(refs), issue, at::kByte, std::nullopt, root);
  }

  Handle reduce_scatter(Shards shards, const Weights& weights, at::ScalarType wire) override {
    if (!is_private()) return all_reduce({shards.begin(), shards.end()}, weights, wire);
    const auto issue = [this, weights](const at::Tensor& flat, const RankBytes& rank_bytes) {
      return group_->reduce_scatter(flat, rank_bytes, Op::kSum, weights);
    };
    const CollectiveOp whole = reduce_scatter_of(shards, group_->rank(), group_->size());
    return slice(whole, std::make_shared<Shards>(std::move(shards)), issue,
                 c10::toRealValueType(wire), scale_for(weights, /*is_weighted_later=*/true));
  }

  Handle all_gather(Shards shards) override {
    const auto issue = [this](const at::Tensor& flat, const RankBytes& rank_bytes) {
      return group_->all_gather(flat, rank_bytes);
    };
    const CollectiveOp whole = all_gather_of(shards, group_->rank(), group_->size());
    const auto tensors = std::make_shared<Shards>(std::move(shards));
    if (is_private()) return slice(whole, tensors, issue, at::kByte, std::nullopt);
    size_t start = 0;
    for (int owner = 0; owner < group_->size(); start += whole.rank_bytes[owner++]) {
      const size_t bytes = whole.rank_bytes[owner];
      CollectiveOp one{whole.source.part(start, bytes), whole.target.part(start, bytes),
                       RankBytes(group_->size())};
      one.rank_bytes[owner] = bytes;
      slice(one, tensors, issue, at::kByte, std::nullopt);
    }
    return last();
  }

  bool is_private() const override { return group_->is_private(); }
  bool has_read_all() const override { return queued_.empty(); }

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
    const bool settled =
        std::ranges::all_of(issued_, [](const Batch& batch) { return batch.work->is_done(); });
    queued_.clear();
    issued_.clear();
    return settled;
  }

  std::optional<int64_t> take_non_finite() override {
    return std::exchange(non_finite_, std::nullopt);
  }

 protected:
  uint64_t completed() const override { return completed_; }

  void complete(uint64_t number, Waiter& waiter, bool /*on_host*/) override {
    if (completed_ >= number) return;
    for (issue(); completed_ < number; issue()) {
      issued_.front().work->wait(waiter);
      retire();
    }
  }

 private:
  using Issue = decltype(Batch::issue);

  Handle last() { return {*this, batches_}; }

  double scale_for(const Weights& weights, bool is_weighted_later) const {
    const double share = weights.of(group_->rank());
    return is_weighted_later && share != 0 ? 1 : share;
  }

  void queue(Batch batch) {
    if (batch.source.bytes() == 0) return;
    queued_.push_back(std::move(batch));
    ++batches_;
  }

  // With a `root`, only that rank reads its tensors, and only the others write theirs.
  Handle cut(TensorRefs refs, const Issue& issue, at::ScalarType dtype, std::optional<double> scale,
             std::optional<int> root) {
    TensorRefs small;
    size_t small_bytes = 0;
    const auto send = [&](TensorRefs members) {
      Batch batch{issue, dtype, scale};
      for (const TensorRef& ref : members) {
        const Span span = span_of(ref);
        const Span gap{.bytes = span.bytes};
        batch.source.append(root && root != group_->rank() ? gap : span);
        batch.target.append(root == group_->rank() ? gap : span);
      }
      batch.is_in_place = members.size() == 1;
      if (batch.is_in_place) batch.flat = flat_view(members.front().tensor, dtype);
      batch.tensors = std::make_shared<TensorRefs>(std::move(members));
      queue(std::move(batch));
    };
    for (TensorRef& ref : refs) {
      const size_t bytes = ref.tensor.nbytes();
      if (bytes == 0) continue;
      if (bytes >= limits_.in_place_bytes) {
        send({std::move(ref)});
        continue;
      }
      if (small_bytes + bytes > limits_.buffer_bytes) {
        send(std::exchange(small, {}));
        small_bytes = 0;
      }
      small.push_back(std::move(ref));
      small_bytes += bytes;
    }
    send(std::move(small));
    return last();
  }

  // Each batch has a slice of every owner's part, so that all links are busy.
  Handle slice(const CollectiveOp& whole, const std::shared_ptr<const void>& tensors,
               const Issue& issue, at::ScalarType dtype, std::optional<double> scale) {
    const size_t count = divide_up(whole.source.bytes(), limits_.buffer_bytes);
    for (size_t index = 0; index < count; ++index) {
      CollectiveOp part = whole.slice(index, count);
      queue({issue, dtype, scale, std::move(part.source), std::move(part.target),
             std::move(part.rank_bytes), tensors});
    }
    return last();
  }

  void issue() {
    for (; !queued_.empty() && (queued_.front().is_in_place || !free_.empty());
         queued_.pop_front()) {
      Batch& batch = queued_.front();
      if (!batch.is_in_place) {
        const auto bytes = static_cast<int64_t>(batch.source.bytes());
        batch.buffer = take_buffer(bytes);
        batch.flat = flat_view(batch.buffer.narrow(0, 0, bytes), batch.dtype);
      }
      pack(batch);
      batch.work = batch.issue(batch.flat, batch.rank_bytes);
      issued_.push_back(std::move(batch));
    }
  }

  at::Tensor take_buffer(int64_t bytes) {
    at::Tensor buffer = std::move(free_.back());
    free_.pop_back();
    if (!buffer.defined() || buffer.numel() < bytes) buffer = at::empty({bytes}, at::kByte);
    return buffer;
  }

  void pack(const Batch& batch) {
    auto* flat = static_cast<std::byte*>(batch.flat.mutable_data_ptr());
    batch.source.visit(0, batch.source.bytes(), [&](const Span& from, size_t offset) {
      std::byte* to = flat + offset;
      if (!batch.scale) {
        if (from.data != nullptr && from.data != to) std::memcpy(to, from.data, from.bytes);
      } else if (*batch.scale == 0) {
        std::memset(to, 0, from.bytes);
      } else if (!scale_finite(number_of(batch.dtype).value(), from, *batch.scale, to,
                               from.tag >= 0 && !non_finite_)) {
        non_finite_ = from.tag;
      }
    });
  }

  void retire() {
    Batch& batch = issued_.front();
    if (!batch.is_in_place) {
      const auto* flat = static_cast<const std::byte*>(batch.flat.const_data_ptr());
      batch.target.visit(0, batch.target.bytes(), [&](const Span& to, size_t offset) {
        if (to.data != nullptr) std::memcpy(to.data, flat + offset, to.bytes);
      });
      free_.push_back(std::move(batch.buffer));
    }
    issued_.pop_front();
    ++completed_;
  }

  const std::shared_ptr<Group> group_;
  const BatchLimits limits_;
  std::vector<at::Tensor> free_;  // undefined until first used
  std::deque<Batch> queued_;
  std::deque<Batch> issued_;
  uint64_t batches_ = 0;
  uint64_t completed_ = 0;
  std::optional<int64_t> non_finite_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(std::shared_ptr<Group> group, BatchLimits limits) {
  return std::make_unique<C10dTransport>(std::move(group), limits);
}

}  // namespace instep
