#include "transport/c10d/batch.h"

#include "kernels/device.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

std::vector<Batch> cut(std::vector<TensorRef> refs, Batch blank, BatchShape shape) {
  std::vector<Batch> batches;
  Batch small = blank;
  const auto send = [&](Batch& batch) {
    if (batch.bytes > 0) batches.push_back(std::exchange(batch, blank));
  };
  const size_t width = c10::elementSize(blank.dtype);
  const auto room_for = [&](size_t bytes) {
    return shape.pads ? padded(bytes / width) * width : bytes;
  };
  const auto add = [&](Batch& batch, TensorRef ref, size_t bytes) {
    batch.refs.push_back(std::move(ref));
    batch.bytes += room_for(bytes);
    batch.has_padding |= room_for(bytes) != bytes;
  };
  for (TensorRef& ref : refs) {
    if (blank.scale && ref.owner != blank.root) {
      send(small);
      small.root = blank.root = ref.owner;
    }
    const at::ScalarType own = c10::toRealValueType(ref.tensor.scalar_type());
    const bool casts = blank.scale && own != blank.dtype;
    const size_t bytes = casts ? ref.tensor.numel() * width : ref.tensor.nbytes();
    Batch large = blank;
    if (bytes == 0) continue;
    if (bytes < shape.in_place_bytes) {
      if (small.bytes + room_for(bytes) > shape.buffer_bytes) send(small);
      add(small, std::move(ref), bytes);
    } else if (!casts) {
      add(large, std::move(ref), bytes);
      send(large);
    } else {
      const auto length = static_cast<int64_t>(shape.buffer_bytes / width);
      for (const at::Tensor& part : flat_view(ref.tensor, own).split(length)) {
        add(large, {part, ref.tag}, part.numel() * width);
        send(large);
      }
    }
  }
  send(small);
  return batches;
}

}  // namespace

bool Batch::is_in_place() const {
  const at::ScalarType own = c10::toRealValueType(refs.front().tensor.scalar_type());
  return refs.size() == 1 && (!scale || own == dtype);
}

std::unique_ptr<Work> Batch::issue(Group& group, const at::Tensor& flat) const {
  if (!scale) return group.broadcast(flat, root);
  return root == kEverybody ? group.reduce(flat, Op::kSum) : group.sum_at(flat, root);
}

std::vector<Batch> batches_of_mean(std::vector<TensorRef> refs, double share, at::ScalarType wire,
                                   BatchShape shape) {
  return cut(std::move(refs), {.dtype = c10::toRealValueType(wire), .scale = share}, shape);
}

std::vector<Batch> batches_of_broadcast(std::vector<TensorRef> refs, int root, BatchShape shape) {
  return cut(std::move(refs), {.root = root}, shape);
}

}  // namespace instep
