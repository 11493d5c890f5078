#include "reducer/pending_buffers.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/collectives.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

Tensors strided_buffers(const Replica& replica) {
  Tensors tensors = buffers_of(replica);
  std::erase_if(tensors, [](const at::Tensor& tensor) {
    return tensor.layout() != at::kStrided || tensor.is_meta() || tensor.numel() == 0;
  });
  return tensors;
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

void PendingBuffers::receive(Communicator& comm, const Replica& replica, int root) {
  clear();
  if (comm.size() == 1) return;
  std::vector<Tensors> by_device;
  std::vector<int64_t> lengths;
  for (const at::Tensor& buffer : strided_buffers(replica)) {
    const auto device_of = [](const Tensors& tensors) { return tensors.front().device(); };
    const size_t flat =
        std::ranges::find(by_device, buffer.device(), device_of) - by_device.begin();
    by_device.resize(std::max(by_device.size(), flat + 1));
    lengths.resize(by_device.size());
    const at::Tensor& bytes = by_device[flat].emplace_back(flat_view(as_block(buffer), at::kByte));
    entries_.push_back({buffer.storage().getWeakStorageImpl(), version_of(buffer), flat,
                        std::exchange(lengths[flat], lengths[flat] + bytes.numel()),
                        bytes.numel()});
  }
  Tensors travelling;
  for (const Tensors& tensors : by_device) {
    const at::Tensor own = at::cat(tensors);
    travelling.push_back(comm.rank() == root ? own : at::empty(own.sizes(), own.options()));
    flats_.push_back({own, travelling.back()});
  }
  broadcast(comm, travelling, root);
  is_root_ = comm.rank() == root;
  if (root == 0 && flats_.size() == 1 && flats_[0].own.is_cpu()) digest_ = replica.buffer_digest();
  if (is_root_ && !digest_) clear();
}

bool PendingBuffers::are_current(const Replica& replica) const {
  if (digest_ != replica.buffer_digest()) return false;
  const auto is_current = [this](const at::Tensor& buffer, const Entry& entry) {
    if (!buffer.is_cpu() || !is_plain_block(buffer) ||
        std::cmp_not_equal(buffer.nbytes(), entry.bytes))
      return false;
    const auto* sent = static_cast<const std::byte*>(flats_[0].roots.const_data_ptr());
    return !is_root_ || std::memcmp(buffer.const_data_ptr(), sent + entry.first, entry.bytes) == 0;
  };
  return std::ranges::equal(buffers_of(replica), entries_, is_current);
}

void PendingBuffers::overwrite(const Replica& replica) {
  if (is_root_) return;
  const auto* sent = static_cast<const std::byte*>(flats_[0].roots.const_data_ptr());
  const Tensors buffers = buffers_of(replica);
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::memcpy(buffers[i].mutable_data_ptr(), sent + entries_[i].first, entries_[i].bytes);
  }
}

void PendingBuffers::apply(const Replica& replica) {
  if (entries_.empty() || is_root_) return;
  const at::NoGradGuard no_grad;
  const Tensors buffers = strided_buffers(replica);
  for (size_t i = 0; i < std::min(buffers.size(), entries_.size()); ++i) {
    const at::Tensor& buffer = buffers[i];
    const Entry& entry = entries_[i];
    if (entry.storage._unsafe_get_target() != buffer.storage().unsafeGetStorageImpl() ||
        entry.version != version_of(buffer)) {
      continue;
    }
    const at::Tensor block = as_block(buffer);
    const at::Tensor now = flat_view(block, at::kByte);
    if (now.numel() != entry.bytes) continue;
    const auto& [own, roots] = flats_[entry.flat];
    const at::Tensor is_unchanged = now.eq(own.narrow(0, entry.first, entry.bytes)).all();
    now.copy_(at::where(is_unchanged, roots.narrow(0, entry.first, entry.bytes), now));
    if (!block.is_same(buffer)) writable_alias(buffer).copy_(block);
  }
  for (const auto& [own, roots] : flats_) {
    for (const at::Tensor& flat : {own, roots}) record_stream("instep::free_buffers", flat);
  }
  clear();
}

std::vector<std::pair<at::Tensor, at::Tensor>> PendingBuffers::flats() const {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  pairs.reserve(flats_.size());
  for (const auto& [own, roots] : flats_) pairs.emplace_back(own, roots);
  return pairs;
}

void PendingBuffers::clear() {
  digest_.reset();
  entries_.clear();
  flats_.clear();
}

}  // namespace instep
