#include "comm/broadcast.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "comm/sparse.h"

namespace instep {
namespace {

using Detours = std::vector<std::pair<at::Tensor, at::Tensor>>;

void start_from(int root, const Tensors& tensors, Channel& channel, Detours& detours) {
  std::vector<Parcel> parcels;
  const auto start = [&] {
    if (!parcels.empty()) channel.transport().start_broadcast(std::exchange(parcels, {}), root);
  };
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_meta()) continue;
    if (tensor.layout() != at::kStrided) {
      broadcast_sparse(channel, tensor, root);
      continue;
    }
    at::Tensor travelling = as_block(tensor);
    if (!travelling.is_same(tensor) && channel.rank() != root) {
      detours.emplace_back(writable_alias(tensor), travelling);
    }
    if (!parcels.empty() && parcels.back().tensor.device() != tensor.device()) start();
    parcels.push_back({std::move(travelling)});
  }
  start();
}

}  // namespace

at::Tensor writable_alias(const at::Tensor& tensor) {
  at::Tensor alias = tensor.is_inference() ? tensor : tensor.variable_data();
  for (int64_t dim = 0; dim < alias.dim(); ++dim) {
    if (alias.stride(dim) == 0 && alias.size(dim) > 1) alias = alias.narrow(dim, 0, 1);
  }
  return alias;
}

at::Tensor as_block(const at::Tensor& tensor) {
  if (is_plain_block(tensor)) return tensor;
  const at::Tensor alias = writable_alias(tensor);
  return at::empty(alias.sizes(), alias.options()).copy_(alias);
}

void broadcast(Channel& channel, const Tensors& tensors, int root) {
  std::vector<Tensors> by_root(root + 1);
  by_root[root] = tensors;
  broadcast_from_each(channel, by_root);
}

void broadcast_from_each(Channel& channel, const std::vector<Tensors>& by_root) {
  if (channel.size() == 1) return;
  const at::NoGradGuard no_grad;
  Detours detours;
  for (int root = 0; root < std::ssize(by_root); ++root) {
    start_from(root, by_root[root], channel, detours);
  }
  channel.transport().finish(channel.vigil());
  for (const auto& [alias, temporary] : detours) alias.copy_(temporary);
}

Tensors buffers_of(const Replica& replica) {
  Tensors tensors;
  tensors.reserve(replica.buffers().size());
  for (const HeldTensor& buffer : replica.buffers()) add_values_of(buffer, tensors);
  return tensors;
}

}  // namespace instep
