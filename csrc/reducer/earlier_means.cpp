#include "reducer/earlier_means.h"

namespace instep {

void EarlierMeans::keep_mean(const Param& param) {
  const auto found = entries_.find(param.handle.get());
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  const at::Tensor& gradient = param.grad();
  if (entry.gradient._unsafe_get_target() != gradient.unsafeGetTensorImpl() ||
      entry.version != gradient._version()) {
    entries_.erase(found);
  } else if (!entry.mean.defined()) {
    entry.mean = gradient.detach().clone();
  }
}

void EarlierMeans::after_local_gradient(const Param& param) {
  const auto found = entries_.find(param.handle.get());
  if (found == entries_.end() || !param.grad().defined()) return;
  found->second.gradient = param.grad().getIntrusivePtr();
  found->second.version = param.grad()._version();
}

void EarlierMeans::begin_step(const std::vector<Param>& params) {
  if (phase_ != Phase::kShadowed) return entries_.clear();
  for (const Param& param : params) keep_mean(param);
}

std::map<size_t, at::Tensor> EarlierMeans::take_additions(const std::vector<Param>& params,
                                                          const Headers& begin_headers) {
  const auto entries = std::exchange(entries_, {});
  if (entries.empty()) return {};
  const Weights weights = weights_of(begin_headers);
  double joined = 0;
  for (const int64_t rank : ranks_with(begin_headers, Header::kJoined)) {
    joined += weights.of(static_cast<int>(rank));
  }
  std::map<size_t, at::Tensor> additions;
  for (size_t i = 0; i < params.size() && 0 < joined && joined < 1; ++i) {
    const auto found = entries.find(params[i].handle.get());
    if (found == entries.end() || !found->second.mean.defined()) continue;
    if (params[i].is_planned()) additions[i] = found->second.mean.mul(joined / (1 - joined));
  }
  return additions;
}

void EarlierMeans::end_step(const std::vector<Param>& params) {
  if (phase_ == Phase::kOutside) return;
  for (const Param& param : params) {
    // A shard adds up its means apart from the gradients that travel.
    if (param.sharding.shard || param.stored_grad || !param.grad().defined()) continue;
    entries_.insert_or_assign(param.handle.get(),
                              Entry{decltype(Entry::gradient)(param.grad().getIntrusivePtr()),
                                    param.grad()._version(),
                                    {}});
  }
}

}  // namespace instep
