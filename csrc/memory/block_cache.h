#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>

namespace instep {

// Large blocks, mapped from the kernel. One that is freed stays mapped, so that the next step need
// not fault it in again. Small objects never get a place here, so they cannot split what is free.
//
// What it keeps never raises the process's peak by more than a sixteenth. Not thread safe.
class BlockCache {
 public:
  // Each block may be a mapping of its own, and Linux allows a process 65,530.
  static constexpr size_t kMostBlocks = 20'000;

  BlockCache() = default;
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;

  // Aligned to a page. Null if the kernel refuses, or if there are too many blocks.
  void* allocate(size_t bytes);
  // False if the block is not from here.
  bool deallocate(void* block);

  // Gives way to the process's other memory. `resident` includes this cache's.
  void note_resident(size_t resident);
  // Unmaps as much as has lain free ever since the last call.
  void release_idle();
  void release_all() { release_down_to(0); }
  // In a forked process, whose parent's memory gives it no allowance.
  void start_afresh(size_t resident);

  size_t live_bytes() const { return live_; }
  size_t free_bytes() const { return free_; }

 private:
  using Ranges = std::map<std::byte*, size_t>;

  void add_free(std::byte* start, size_t size);
  Ranges::iterator remove_free(Ranges::iterator range);
  void keep_under_peak();
  void release_down_to(size_t limit);

  std::unordered_map<void*, size_t> blocks_;
  Ranges by_address_;
  std::set<std::pair<size_t, std::byte*>> by_size_;
  size_t live_ = 0;
  size_t free_ = 0;
  size_t least_free_ = 0;  // since the last `release_idle`
  int64_t others_ = 0;     // below zero if blocks have pages that nobody has touched
  int64_t peak_ = 0;       // of `others_ + live_`, which is the peak without a cache
  int64_t inherited_ = 0;  // of that
};

}  // namespace instep
