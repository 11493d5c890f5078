#include "plan/assign.h"

#include <algorithm>
#include <unordered_map>

namespace instep {
namespace {

struct OpenBucket {
  Bucket bucket;
  size_t bytes = 0;
  size_t closed_before = 0;
};

struct BucketKeyHash {
  size_t operator()(const BucketKey& key) const { return key.hash; }
};

}  // namespace

std::vector<Bucket> assign_by_size(std::span<const Item> items, std::span<const size_t> limits) {
  std::vector<Bucket> buckets;
  std::unordered_map<BucketKey, OpenBucket, BucketKeyHash> open_by_key;
  for (const Item& item : items) {
    if (item.alone) {
      buckets.push_back({{item.index}, 0});
      continue;
    }
    OpenBucket& open = open_by_key[item.key];
    open.bucket.members.push_back(item.index);
    open.bucket.limit = limits[std::min(open.closed_before, limits.size() - 1)];
    open.bytes += item.bytes;
    if (open.bytes >= open.bucket.limit) {
      buckets.push_back(std::move(open.bucket));
      open = {.bucket = {}, .bytes = 0, .closed_before = open.closed_before + 1};
    }
  }
  for (auto& [key, open] : open_by_key) {
    if (!open.bucket.members.empty()) buckets.push_back(std::move(open.bucket));
  }
  return buckets;
}

}  // namespace instep
