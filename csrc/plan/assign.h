// Bucket assignment by size: descriptions of tensors in, buckets out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace instep {

// What tensors must share to share a bucket: a dtype and a device.
struct BucketKey {
  uint32_t id = 0;
  // Decides the order of the buckets that are still open when the items run out.
  size_t hash = 0;

  bool operator==(const BucketKey&) const = default;
};

struct Item {
  size_t index = 0;  // what the item is called in the result
  size_t bytes = 0;
  BucketKey key;
  bool alone = false;  // gets a bucket of its own, with limit 0
};

struct Bucket {
  std::vector<size_t> members;
  size_t limit = 0;

  bool operator==(const Bucket&) const = default;
};

// Fills one bucket per key in the items' order, closing it once it holds its limit or more. Each
// key works through `limits` (not empty) and then stays at the last. Buckets come out in the order
// they closed. Takes linear time.
std::vector<Bucket> assign_by_size(std::span<const Item> items, std::span<const size_t> limits);

}  // namespace instep
