#include "transport/c10d/batch.h"

#include "kernels/device.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

std::vector<Load> cut(std::vector<Parcel> parcels, Load blank, LoadShape shape) {
  std::vector<Load> loads;
  Load small = blank;
  const auto send = [&](Load& load) {
    if (load.bytes > 0) loads.push_back(std::exchange(load, blank));
  };
  const size_t width = c10::elementSize(blank.dtype);
  const auto room_for = [&](size_t bytes) {
    return shape.pads ? padded(bytes / width) * width : bytes;
  };
  const auto add = [&](Load& load, Parcel parcel, size_t bytes) {
    load.parcels.push_back(std::move(parcel));
    load.bytes += room_for(bytes);
    load.has_padding |= room_for(bytes) != bytes;
  };
  for (Parcel& parcel : parcels) {
    if (blank.scale && parcel.owner != blank.root) {
      send(small);
      small.root = blank.root = parcel.owner;
    }
    const at::ScalarType own = c10::toRealValueType(parcel.tensor.scalar_type());
    const bool casts = blank.scale && own != blank.dtype;
    const size_t bytes = casts ? parcel.tensor.numel() * width : parcel.tensor.nbytes();
    Load large = blank;
    if (bytes == 0) continue;
    if (bytes < shape.in_place_bytes) {
      if (small.bytes + room_for(bytes) > shape.buffer_bytes) send(small);
      add(small, std::move(parcel), bytes);
    } else if (!casts) {
      add(large, std::move(parcel), bytes);
      send(large);
    } else {
      const auto length = static_cast<int64_t>(shape.buffer_bytes / width);
      for (const at::Tensor& part : flat_view(parcel.tensor, own).split(length)) {
        add(large, {part, parcel.tag}, part.numel() * width);
        send(large);
      }
    }
  }
  send(small);
  return loads;
}

}  // namespace

bool Load::is_in_place() const {
  const at::ScalarType own = c10::toRealValueType(parcels.front().tensor.scalar_type());
  return parcels.size() == 1 && (!scale || own == dtype);
}

std::unique_ptr<Pending> Load::issue(Group& group, const at::Tensor& flat) const {
  if (!scale) return group.broadcast(flat, root);
  return root == kEverybody ? group.reduce(flat, Op::kSum) : group.sum_at(flat, root);
}

std::vector<Load> loads_of_mean(std::vector<Parcel> parcels, double share, at::ScalarType wire,
                                LoadShape shape) {
  return cut(std::move(parcels), {.dtype = c10::toRealValueType(wire), .scale = share}, shape);
}

std::vector<Load> loads_of_broadcast(std::vector<Parcel> parcels, int root, LoadShape shape) {
  return cut(std::move(parcels), {.root = root}, shape);
}

}  // namespace instep
