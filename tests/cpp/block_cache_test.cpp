#include "memory/block_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace instep {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

TEST(BlockCache, WhatIsFreedIsSplitAndJoinedAgain) {
  BlockCache cache;
  void* whole = cache.allocate(3 * kMiB);
  ASSERT_TRUE(cache.deallocate(whole));
  const std::vector<void*> parts{cache.allocate(kMiB), cache.allocate(kMiB), cache.allocate(kMiB)};
  EXPECT_EQ(parts[0], whole);
  EXPECT_EQ(cache.free_bytes(), 0);
  for (const int index : {0, 2, 1}) cache.deallocate(parts[index]);
  EXPECT_EQ(cache.allocate(3 * kMiB), whole);
  EXPECT_FALSE(cache.deallocate(&cache));
}

TEST(BlockCache, BlocksOfAnySizesStayApartAndUnderThePeak) {
  for (int seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    BlockCache cache;
    std::vector<std::pair<unsigned char*, size_t>> blocks;
    size_t peak = 0;
    for (int turn = 0; turn < 600; ++turn) {
      if (random() % 40 >= blocks.size()) {
        const size_t size = 1 + (random() % (size_t{4096} << (random() % 7)));
        auto* block = static_cast<unsigned char*>(cache.allocate(size));
        std::memset(block, static_cast<int>(size), size);
        blocks.emplace_back(block, size);
      } else {
        std::swap(blocks[random() % blocks.size()], blocks.back());
        const auto [block, size] = blocks.back();
        ASSERT_EQ(std::count(block, block + size, static_cast<unsigned char>(size)), size);
        ASSERT_TRUE(cache.deallocate(block));
        blocks.pop_back();
      }
      peak = std::max(peak, cache.live_bytes());
      ASSERT_LE(cache.live_bytes() + cache.free_bytes(), peak + (peak / 16));
    }
  }
}

TEST(BlockCache, ItGivesWayToTheProcesssOtherMemory) {
  BlockCache cache;
  cache.deallocate(cache.allocate(32 * kMiB));
  cache.note_resident(34 * kMiB);
  EXPECT_EQ(cache.free_bytes(), 32 * kMiB);
  cache.note_resident(52 * kMiB);
  EXPECT_EQ(cache.free_bytes(), 14 * kMiB);
}

TEST(BlockCache, AForkKeepsNoMoreThanItsOwnPeak) {
  BlockCache cache;
  cache.deallocate(cache.allocate(64 * kMiB));
  cache.start_afresh(1024 * kMiB);
  EXPECT_EQ(cache.free_bytes(), 0);
  for (size_t mib = 1; mib <= 16; ++mib) cache.deallocate(cache.allocate(mib * kMiB));
  EXPECT_LE(cache.free_bytes(), 17 * kMiB);
}

TEST(BlockCache, OnlyWhatNobodyHasUsedIsIdle) {
  BlockCache cache;
  cache.deallocate(cache.allocate(8 * kMiB));
  cache.release_idle();
  EXPECT_EQ(cache.free_bytes(), 8 * kMiB);
  cache.deallocate(cache.allocate(3 * kMiB));
  cache.release_idle();
  EXPECT_EQ(cache.free_bytes(), 3 * kMiB);
  cache.release_idle();
  EXPECT_EQ(cache.free_bytes(), 0);
}

TEST(BlockCache, WhatItCannotGiveLeavesItEmptyAndUsable) {
  BlockCache cache;
  cache.deallocate(cache.allocate(kMiB));
  EXPECT_EQ(cache.allocate(SIZE_MAX), nullptr);
  EXPECT_EQ(cache.allocate(size_t{1} << 60), nullptr);
  EXPECT_EQ(cache.free_bytes(), 0);
  for (size_t i = 0; i < BlockCache::kMostBlocks; ++i) ASSERT_NE(cache.allocate(1), nullptr);
  EXPECT_EQ(cache.allocate(1), nullptr);
}

}  // namespace
}  // namespace instep
