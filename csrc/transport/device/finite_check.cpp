#include "transport/device/finite_check.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "transport/device/packing.h"

namespace instep {

void FiniteCheck::add(at::Tensor flags, std::vector<int64_t> tags) {
  unsent_.push_back({std::move(flags), std::move(tags)});
}

void FiniteCheck::inspect(std::span<const TensorRef> refs) {
  std::vector<at::Tensor> views;
  std::vector<int64_t> tags;
  for (const TensorRef& ref : refs) {
    views.push_back(flat_view(ref.tensor, c10::toRealValueType(ref.tensor.scalar_type())));
    tags.push_back(ref.tag);
  }
  // The largest magnitude cannot overflow, and times zero it is NaN unless it is finite.
  const auto largest = at::_foreach_norm(views, std::numeric_limits<double>::infinity());
  add(at::stack(largest).mul_(0).isnan(), std::move(tags));
}

void FiniteCheck::send(c10::Device device) {
  std::vector<at::Tensor> flags;
  std::vector<int64_t> tags;
  std::erase_if(unsent_, [&](const Flags& entry) {
    if (entry.flags.device() != device) return false;
    flags.push_back(entry.flags);
    tags.insert(tags.end(), entry.tags.begin(), entry.tags.end());
    return true;
  });
  if (!flags.empty()) sent_.emplace_back(at::cat(flags), std::move(tags));
}

std::optional<int64_t> FiniteCheck::take_non_finite() {
  std::optional<int64_t> non_finite;
  if (sent_.empty() || is_capturing(sent_.front().flags.device())) return non_finite;
  for (; !sent_.empty(); sent_.pop_front()) {
    const at::Tensor arrived = sent_.front().flags.get();
    if (!arrived.defined()) break;
    const std::span<const bool> flags(arrived.const_data_ptr<bool>(), arrived.numel());
    const auto first = std::ranges::find(flags, true);
    if (!non_finite && first != flags.end()) non_finite = sent_.front().tags[first - flags.begin()];
  }
  return non_finite;
}

}  // namespace instep
