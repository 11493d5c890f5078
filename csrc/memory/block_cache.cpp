#include "memory/block_cache.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace instep {
namespace {

size_t whole_pages(size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

std::byte* map_block(size_t size) {
  void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  madvise(block, size, MADV_HUGEPAGE);  // which makes a miss several times cheaper
  return static_cast<std::byte*>(block);
}

}  // namespace

void* BlockCache::allocate(size_t bytes) {
  if (blocks_.size() >= kMostBlocks || bytes > PTRDIFF_MAX) return nullptr;
  const size_t size = whole_pages(bytes);
  std::byte* block = nullptr;
  if (const auto fit = by_size_.lower_bound({size, nullptr}); fit != by_size_.end()) {
    const auto [length, start] = *fit;
    remove_free(by_address_.find(start));
    if (length > size) add_free(start + size, length - size);
    block = start;
  } else if (block = map_block(size); block == nullptr) {
    release_all();
    return nullptr;
  }
  blocks_.emplace(block, size);
  live_ += size;
  keep_under_peak();
  return block;
}

bool BlockCache::deallocate(void* block) {
  const auto found = blocks_.extract(block);
  if (found.empty()) return false;
  auto* start = static_cast<std::byte*>(block);
  size_t size = found.mapped();
  live_ -= size;
  auto next = by_address_.lower_bound(start);
  if (next != by_address_.end() && next->first == start + size) {
    size += next->second;
    next = remove_free(next);
  }
  if (next != by_address_.begin()) {
    if (const auto previous = std::prev(next); previous->first + previous->second == start) {
      start = previous->first;
      size += previous->second;
      remove_free(previous);
    }
  }
  add_free(start, size);
  return true;
}

void BlockCache::note_resident(size_t resident) {
  others_ = static_cast<int64_t>(resident) - static_cast<int64_t>(live_ + free_);
  keep_under_peak();
}

void BlockCache::release_idle() {
  release_down_to(free_ - least_free_);
  least_free_ = free_;
}

void BlockCache::start_afresh(size_t resident) {
  note_resident(resident);
  peak_ = inherited_ = others_ + static_cast<int64_t>(live_);
  release_all();
}

void BlockCache::add_free(std::byte* start, size_t size) {
  by_address_.emplace(start, size);
  by_size_.emplace(size, start);
  free_ += size;
}

BlockCache::Ranges::iterator BlockCache::remove_free(Ranges::iterator range) {
  by_size_.erase({range->second, range->first});
  free_ -= range->second;
  return by_address_.erase(range);
}

void BlockCache::keep_under_peak() {
  const int64_t needed = others_ + static_cast<int64_t>(live_);
  peak_ = std::max(peak_, needed);
  release_down_to(peak_ + ((peak_ - inherited_) / 16) - needed);
}

// The smallest ranges go first, since they fit the fewest requests.
void BlockCache::release_down_to(size_t limit) {
  while (free_ > limit) {
    const auto [size, start] = *by_size_.begin();
    const size_t kept = size - std::min(size, whole_pages(free_ - limit));
    if (munmap(start + kept, size - kept) != 0) break;  // the process has too many mappings
    remove_free(by_address_.find(start));
    if (kept > 0) add_free(start, kept);
  }
  least_free_ = std::min(least_free_, free_);
}

}  // namespace instep
