#include "transport/c10d/batch_transport.h"

#include "kernels/device.h"
#include "transport/device/packing.h"

namespace instep {

Transport::Handle BatchTransport::cut(TensorRefs refs, const Batch& blank) {
  Batch small = blank;
  const auto send = [&](Batch& batch) {
    if (batch.bytes == 0) return;
    queued_.push_back(std::exchange(batch, blank));
    ++batches_;
  };
  const size_t width = c10::elementSize(blank.dtype);
  const auto room_for = [&](size_t bytes) {
    return shape_.pads ? padded(bytes / width) * width : bytes;
  };
  const auto add = [&](Batch& batch, TensorRef ref, size_t bytes) {
    batch.refs.push_back(std::move(ref));
    batch.bytes += room_for(bytes);
    batch.has_padding |= room_for(bytes) != bytes;
  };
  for (TensorRef& ref : refs) {
    const at::ScalarType own = c10::toRealValueType(ref.tensor.scalar_type());
    const bool casts = blank.scale && own != blank.dtype;
    const size_t bytes = casts ? ref.tensor.numel() * width : ref.tensor.nbytes();
    Batch large = blank;
    if (bytes == 0) continue;
    if (bytes < shape_.in_place_bytes) {
      if (small.bytes + room_for(bytes) > shape_.buffer_bytes) send(small);
      add(small, std::move(ref), bytes);
    } else if (!casts) {
      add(large, std::move(ref), bytes);
      send(large);
    } else {
      const auto length = static_cast<int64_t>(shape_.buffer_bytes / width);
      for (const at::Tensor& part : flat_view(ref.tensor, own).split(length)) {
        add(large, {part, ref.tag}, part.numel() * width);
        send(large);
      }
    }
  }
  send(small);
  return {*this, batches_};
}

bool Batch::is_in_place() const {
  const at::ScalarType own = c10::toRealValueType(refs.front().tensor.scalar_type());
  return refs.size() == 1 && (!scale || own == dtype);
}

std::unique_ptr<Work> Batch::issue(Group& group, const at::Tensor& flat) const {
  if (!scale) return group.broadcast(flat, root);
  if (weights) return group.mean(flat, *weights);
  return root == kEverybody ? group.reduce(flat, Op::kSum) : group.sum_at(flat, root);
}

Batch BatchTransport::blank_mean(const Weights& weights, at::ScalarType wire) const {
  Batch blank{.dtype = c10::toRealValueType(wire), .scale = weights.of(group_->rank())};
  if (group_->has_mean(blank.dtype)) {
    blank.scale = blank.scale == 0.0 ? 0 : 1;
    blank.weights = std::make_shared<Weights>(weights);
  }
  return blank;
}

Transport::Handle BatchTransport::all_reduce(TensorRefs refs, const Weights& weights,
                                             at::ScalarType wire) {
  return cut(std::move(refs), blank_mean(weights, wire));
}

Transport::Handle BatchTransport::reduce_scatter(Shards shards, const Weights& weights,
                                                 at::ScalarType wire) {
  Batch blank = blank_mean(weights, wire);
  for (blank.root = 0; blank.root < std::ssize(shards); ++blank.root)
    cut(std::move(shards[blank.root]), blank);
  return {*this, batches_};
}

Transport::Handle BatchTransport::all_gather(Shards shards) {
  for (int owner = 0; owner < std::ssize(shards); ++owner)
    broadcast(std::move(shards[owner]), owner);
  return {*this, batches_};
}

}  // namespace instep
