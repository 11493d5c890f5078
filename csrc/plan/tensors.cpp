#include "plan/tensors.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "base/text.h"

namespace instep {

BucketKey bucket_key_of(at::ScalarType dtype, c10::Device device) {
  const auto id = (static_cast<uint32_t>(dtype) << 16) |
                  (static_cast<uint32_t>(device.type()) << 8) |
                  static_cast<uint8_t>(device.index());
  // torch's last, part-filled buckets come out in the order of a hash table with this key.
  return {id, c10::get_hash(dtype, device)};
}

std::vector<Bucket> assign_tensors(std::span<const at::Tensor* const> tensors,
                                   const std::vector<int64_t>& limits,
                                   const std::vector<bool>& expect_sparse,
                                   const std::vector<int64_t>& indices, const Log& log) {
  const auto refuse = [&](const auto&... parts) { log.raise("argument", cat(parts...)); };
  if (limits.empty()) refuse("bucket_size is empty. Give at least one limit, in bytes.");
  if (std::ranges::min(limits) < 0) {
    refuse("bucket_size holds a negative limit: ", std::ranges::min(limits), ".");
  }
  for (const auto& [name, length] : {std::pair("expect_sparse_gradient", expect_sparse.size()),
                                     std::pair("tensor_indices", indices.size())}) {
    if (length != 0 && length != tensors.size()) {
      refuse(name, " has length ", length, ", but there are ", tensors.size(),
             " tensors. Give one entry for each tensor, or none.");
    }
  }

  std::vector<Item> items;
  items.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    // The time goes in fetching the tensors' headers, which lie all over memory.
    __builtin_prefetch(tensors[std::min(i + 32, tensors.size() - 1)]);
    const auto* ahead = tensors[std::min(i + 16, tensors.size() - 1)]->unsafeGetTensorImpl();
    __builtin_prefetch(ahead);
    __builtin_prefetch(reinterpret_cast<const char*>(ahead) + sizeof *ahead - 1);
    const at::Tensor& tensor = *tensors[i];
    if (tensor.is_sparse()) refuse("No support for sparse tensors.");
    const int64_t index = indices.empty() ? static_cast<int64_t>(i) : indices[i];
    if (index < 0) refuse("tensor_indices holds a negative index: ", index, ".");
    if (!expect_sparse.empty() && index >= std::ssize(expect_sparse)) {
      refuse("tensor_indices holds ", index, ", which is past the end of expect_sparse_gradient.");
    }
    items.push_back({static_cast<size_t>(index), tensor.numel() * tensor.itemsize(),
                     bucket_key_of(tensor.scalar_type(), tensor.device()),
                     !expect_sparse.empty() && expect_sparse[index]});
  }

  std::vector<Bucket> buckets =
      assign_by_size(items, std::vector<size_t>(limits.begin(), limits.end()));
  if (indices.empty()) {
    std::ranges::sort(buckets, {}, [](const Bucket& bucket) { return bucket.members.front(); });
  }
  return buckets;
}

}  // namespace instep
