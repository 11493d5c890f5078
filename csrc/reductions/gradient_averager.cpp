#include "reductions/gradient_averager.h"

#include <algorithm>

#include "transport/device/packing.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

// A stable sort by owner rank.
std::vector<TensorRef> by_owner(std::vector<TensorRef> refs, int ranks) {
  std::vector<std::vector<TensorRef>> lists(ranks);
  for (TensorRef& ref : refs) lists[ref.owner].push_back(std::move(ref));
  refs.clear();
  for (auto& list : lists) std::ranges::move(list, std::back_inserter(refs));
  return refs;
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

void GradientAverager::add(at::Tensor& gradient, const Param& param, size_t index) {
  at::ScalarType dtype = param.grad_dtype();
  if (!gradient.defined() || gradient.layout() != at::kStrided) {
    at::Tensor dense = param.new_gradient(dtype);
    fill_from(dense, gradient);
    gradient = std::move(dense);
  }
  if (!number_of(dtype)) dtype = at::kFloat;  // the 8-bit formats
  const at::ScalarType wire = c10::isComplexType(dtype) ? dtype : wire_dtype_.value_or(dtype);
  if (gradient.is_cpu()) dtype = wire;  // an accelerator casts as it packs

  const bool has_owners = reduce_scatters_ && param.sharding.shard;
  at::Tensor travelling = gradient;
  if (gradient.scalar_type() != dtype || !param.is_laid_out(gradient)) {
    travelling = param.new_gradient(dtype).copy_(gradient);
    if (!has_owners) stagings_.push_back({gradient, travelling});
  }
  if (!refs_.empty() && (refs_.back().tensor.scalar_type() != dtype ||
                         refs_.back().tensor.device() != travelling.device() ||
                         (refs_.back().owner != kEverybody) != has_owners)) {
    start();
  }
  wire_ = wire;
  bytes_ += travelling.numel() * c10::elementSize(wire);
  const int64_t tag = step_ ? NonFinite{*step_, index}.tag() : -1;
  if (!has_owners) return refs_.push_back({std::move(travelling), tag});

  record_stream("instep::free_gradient", gradient);
  gradient.reset();
  const at::Tensor flat = flat_view(travelling, dtype);
  for (const auto& [owner, start, length] : param.sharding.shard->ranges()) {
    refs_.push_back({flat.narrow(0, start, length), tag, owner});
  }
  deliveries_.push_back({param.sharding.shard, flat});
}

void GradientAverager::start() {
  if (refs_.empty()) return;
  std::vector<TensorRef> refs = std::exchange(refs_, {});
  // A single rank still calls the user's group, whose all-reduce may reach further than its size
  // says.
  if (comm_.size() == 1 && comm_.transport().is_private(refs.front().tensor.device())) return;
  if (refs.front().owner != kEverybody) refs = by_owner(std::move(refs), comm_.size());
  comm_.transport().start_mean(std::move(refs), weights_, wire_);
}

void GradientAverager::finish() {
  comm_.transport().finish(comm_.watchdog());
  deliver();
}

void GradientAverager::drain(Waiter& waiter) {
  comm_.transport().drain(waiter);
  deliver();
}

void GradientAverager::deliver() {
  for (const auto& [shard, flat] : std::exchange(deliveries_, {})) {
    shard->receive(flat);
    record_stream("instep::free_delivered", flat);
  }
  for (const auto& [gradient, temporary] : std::exchange(stagings_, {})) {
    gradient.copy_(temporary);
    record_stream("instep::free_temporary", temporary);
  }
}

}  // namespace instep
