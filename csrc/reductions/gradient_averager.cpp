#include "reductions/gradient_averager.h"

#include <algorithm>

#include "transport/device/packing.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

// Each owner's stay in their order, which is the same on all ranks.
std::vector<Parcel> by_owner(std::vector<Parcel> parcels, int ranks) {
  std::vector<std::vector<Parcel>> lists(ranks);
  for (Parcel& parcel : parcels) lists[parcel.owner].push_back(std::move(parcel));
  parcels.clear();
  for (auto& list : lists) std::ranges::move(list, std::back_inserter(parcels));
  return parcels;
}

}  // namespace

void fill_from(const at::Tensor& dense, const at::Tensor& gradient) {
  if (!gradient.defined()) {
    dense.zero_();
  } else if (gradient.layout() == at::kStrided) {
    dense.copy_(gradient);
  } else {
    dense.copy_(gradient.to_dense());
  }
}

void Means::add(at::Tensor& gradient, const Param& param, size_t index) {
  at::ScalarType dtype = param.grad_dtype();
  if (!gradient.defined() || gradient.layout() != at::kStrided) {
    at::Tensor dense = param.new_gradient(dtype);
    fill_from(dense, gradient);
    gradient = std::move(dense);
  }
  if (!number_of(dtype)) dtype = at::kFloat;  // the 8-bit formats
  const at::ScalarType wire = c10::isComplexType(dtype) ? dtype : wire_dtype_.value_or(dtype);
  if (gradient.is_cpu()) dtype = wire;  // an accelerator casts as it packs

  const bool has_owners = sends_to_owners_ && param.sharding.shard;
  at::Tensor travelling = gradient;
  if (gradient.scalar_type() != dtype || !param.is_laid_out(gradient)) {
    travelling = param.new_gradient(dtype).copy_(gradient);
    if (!has_owners) detours_.push_back({gradient, travelling});
  }
  if (!parcels_.empty() && (parcels_.back().tensor.scalar_type() != dtype ||
                            parcels_.back().tensor.device() != travelling.device() ||
                            (parcels_.back().owner != kEverybody) != has_owners)) {
    start();
  }
  wire_ = wire;
  bytes_ += travelling.numel() * c10::elementSize(wire);
  const int64_t tag = step_ ? Suspect{*step_, index}.tag() : -1;
  if (!has_owners) return parcels_.push_back({std::move(travelling), tag});

  record_stream("instep::free_gradient", gradient);
  gradient.reset();
  const at::Tensor flat = flat_view(travelling, dtype);
  for (const auto& [owner, start, length] : param.sharding.shard->pieces()) {
    parcels_.push_back({flat.narrow(0, start, length), tag, owner});
  }
  deliveries_.push_back({param.sharding.shard, flat});
}

void Means::start() {
  if (parcels_.empty()) return;
  std::vector<Parcel> parcels = std::exchange(parcels_, {});
  // A lone rank still uses the user's group, which may stand for more than it says.
  if (channel_.size() == 1 && channel_.transport().is_private(parcels.front().tensor.device()))
    return;
  if (parcels.front().owner != kEverybody) parcels = by_owner(std::move(parcels), channel_.size());
  channel_.transport().start_mean(std::move(parcels), shares_, wire_);
}

void Means::finish() {
  channel_.transport().finish(channel_.vigil());
  deliver();
}

void Means::drain(Waiter& waiter) {
  channel_.transport().drain(waiter);
  deliver();
}

void Means::deliver() {
  for (const auto& [shard, flat] : std::exchange(deliveries_, {})) {
    shard->receive(flat);
    record_stream("instep::free_delivered", flat);
  }
  for (const auto& [gradient, temporary] : std::exchange(detours_, {})) {
    gradient.copy_(temporary);
    record_stream("instep::free_temporary", temporary);
  }
}

}  // namespace instep
