#include "reducer/broadcast.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "reducer/sparse.h"

namespace instep {
namespace {

// An alias with a version counter of its own, in which each value of an expanded tensor stands
// once.
at::Tensor writable_alias(const at::Tensor& tensor) {
  at::Tensor alias = tensor.is_inference() ? tensor : tensor.variable_data();
  for (int64_t dim = 0; dim < alias.dim(); ++dim) {
    if (alias.stride(dim) == 0 && alias.size(dim) > 1) alias = alias.narrow(dim, 0, 1);
  }
  return alias;
}

}  // namespace

void broadcast(Channel& channel, const Tensors& tensors, int root) {
  if (channel.size() == 1) return;
  const at::NoGradGuard no_grad;
  std::vector<Parcel> parcels;
  const auto start = [&] {
    if (!parcels.empty()) channel.transport().start_broadcast(std::exchange(parcels, {}), root);
  };
  std::vector<std::pair<at::Tensor, at::Tensor>> detours;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_meta()) continue;
    if (tensor.layout() != at::kStrided) {
      broadcast_sparse(channel, tensor, root);
      continue;
    }
    at::Tensor travelling = tensor;
    if (!is_plain_block(tensor)) {
      const at::Tensor alias = writable_alias(tensor);
      travelling = at::empty(alias.sizes(), alias.options()).copy_(alias);
      if (channel.rank() != root) detours.emplace_back(alias, travelling);
    }
    if (!parcels.empty() && parcels.back().tensor.device() != tensor.device()) start();
    parcels.push_back({std::move(travelling)});
  }
  start();
  channel.transport().finish(channel.vigil());
  for (const auto& [alias, temporary] : detours) alias.copy_(temporary);
}

Tensors buffers_of(const Replica& replica) {
  Tensors tensors;
  tensors.reserve(replica.buffers().size());
  for (const NamedTensor& buffer : replica.buffers()) tensors.push_back(buffer.tensor);
  return tensors;
}

}  // namespace instep
