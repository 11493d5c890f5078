#include "comm/collectives.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

namespace instep {
namespace {

// One collective is started for each device: a broadcast if there is a `root`, who owns all.
void copy_from_owners(Communicator& comm, Shards shards, std::optional<int> root) {
  if (comm.size() == 1) return;
  const at::NoGradGuard no_grad;
  std::vector<std::pair<c10::Device, Shards>> by_device;
  std::vector<std::pair<at::Tensor, at::Tensor>> stagings;
  for (Sharded& sharded : shards) {
    const at::Tensor tensor = sharded.tensor;
    const int owner = sharded.ranges.front().owner;
    if (tensor.is_meta()) continue;
    if (tensor.layout() != at::kStrided) {
      broadcast_sparse(comm, tensor, owner);
      continue;
    }
    sharded.tensor = as_block(tensor);
    const bool is_whole = sharded.ranges.size() == 1;
    if (is_whole) sharded.ranges.front().length = sharded.tensor.numel();
    if (!sharded.tensor.is_same(tensor) && (!is_whole || comm.rank() != owner)) {
      stagings.emplace_back(writable_alias(tensor), sharded.tensor);
    }
    auto on = std::ranges::find(by_device, tensor.device(), [](auto& d) { return d.first; });
    if (on == by_device.end()) on = by_device.emplace(on, tensor.device(), Shards());
    on->second.push_back(std::move(sharded));
  }
  std::vector<Transport::Handle> handles;
  for (auto& [device, blocks] : by_device) {
    Transport& transport = comm.transports().of(device);
    handles.push_back(root ? transport.broadcast({blocks.begin(), blocks.end()}, *root)
                           : transport.all_gather(std::move(blocks)));
  }
  comm.transports().read_all(comm.watchdog());
  for (const Transport::Handle& handle : handles) handle.wait(comm.watchdog());
  for (const auto& [alias, temporary] : stagings) alias.copy_(temporary);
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
  Shards shards;
  shards.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) shards.push_back(Sharded::owned_by(root, tensor));
  copy_from_owners(comm, std::move(shards), root);
}

void all_gather(Communicator& comm, Shards shards) {
  copy_from_owners(comm, std::move(shards), std::nullopt);
}

Tensors buffers_of(const Replica& replica) {
  Tensors tensors;
  tensors.reserve(replica.buffers().size());
  for (const HeldTensor& buffer : replica.buffers()) add_values_of(buffer, tensors);
  return tensors;
}

}  // namespace instep
