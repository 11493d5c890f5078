#include "comm/broadcast.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "comm/sparse.h"

namespace instep {
namespace {

using Stagings = std::vector<std::pair<at::Tensor, at::Tensor>>;

void start_from(int root, const Tensors& tensors, Communicator& comm, Stagings& stagings) {
  std::vector<TensorRef> refs;
  const auto start = [&] {
    if (!refs.empty()) comm.transport().start_broadcast(std::exchange(refs, {}), root);
  };
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_meta()) continue;
    if (tensor.layout() != at::kStrided) {
      broadcast_sparse(comm, tensor, root);
      continue;
    }
    at::Tensor travelling = as_block(tensor);
    if (!travelling.is_same(tensor) && comm.rank() != root) {
      stagings.emplace_back(writable_alias(tensor), travelling);
    }
    if (!refs.empty() && refs.back().tensor.device() != tensor.device()) start();
    refs.push_back({std::move(travelling)});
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

void broadcast(Communicator& comm, const Tensors& tensors, int root) {
  std::vector<Tensors> by_root(root + 1);
  by_root[root] = tensors;
  broadcast_from_each(comm, by_root);
}

void broadcast_from_each(Communicator& comm, const std::vector<Tensors>& by_root) {
  if (comm.size() == 1) return;
  const at::NoGradGuard no_grad;
  Stagings stagings;
  for (int root = 0; root < std::ssize(by_root); ++root) {
    start_from(root, by_root[root], comm, stagings);
  }
  comm.transport().finish(comm.watchdog());
  for (const auto& [alias, temporary] : stagings) alias.copy_(temporary);
}

Tensors buffers_of(const Replica& replica) {
  Tensors tensors;
  tensors.reserve(replica.buffers().size());
  for (const HeldTensor& buffer : replica.buffers()) add_values_of(buffer, tensors);
  return tensors;
}

}  // namespace instep
