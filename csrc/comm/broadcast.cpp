#include "comm/collectives.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

namespace instep {
namespace {

// `lists[i]` belongs to rank `first + i`. One collective is started for each device.
void copy_from_owners(Communicator& comm, std::span<const Tensors> lists, int first) {
  if (comm.size() == 1) return;
  const at::NoGradGuard no_grad;
  std::vector<std::pair<c10::Device, Shards>> by_device;
  std::vector<std::pair<at::Tensor, at::Tensor>> stagings;
  for (int owner = first; owner < first + std::ssize(lists); ++owner) {
    for (const at::Tensor& tensor : lists[owner - first]) {
      if (tensor.is_meta()) continue;
      if (tensor.layout() != at::kStrided) {
        broadcast_sparse(comm, tensor, owner);
        continue;
      }
      at::Tensor block = as_block(tensor);
      if (!block.is_same(tensor) && comm.rank() != owner) {
        stagings.emplace_back(writable_alias(tensor), block);
      }
      auto on = std::ranges::find(by_device, tensor.device(), [](auto& d) { return d.first; });
      if (on == by_device.end()) on = by_device.emplace(on, tensor.device(), Shards(lists.size()));
      on->second[owner - first].push_back({std::move(block)});
    }
  }
  std::vector<Transport::Handle> handles;
  for (auto& [device, shards] : by_device) {
    Transport& transport = comm.transports().of(device);
    handles.push_back(shards.size() == 1 ? transport.broadcast(std::move(shards[0]), first)
                                         : transport.all_gather(std::move(shards)));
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
  copy_from_owners(comm, {&tensors, 1}, root);
}

void all_gather(Communicator& comm, std::span<const Tensors> by_owner) {
  copy_from_owners(comm, by_owner, 0);
}

Tensors buffers_of(const Replica& replica) {
  Tensors tensors;
  tensors.reserve(replica.buffers().size());
  for (const HeldTensor& buffer : replica.buffers()) add_values_of(buffer, tensors);
  return tensors;
}

}  // namespace instep
