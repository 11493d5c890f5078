// The CUDA kernels' arithmetic, with loops in place of blocks and threads.
#include "kernels/tiles.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

namespace instep {
namespace {

// Returns the number of launches.
int run_on_host(const PackJob& job, bool may_be_large = true) {
  int launches = 0;
  tiles::with_types(job, [&]<typename Own, typename Wire>(Own, Wire) {
    tiles::for_tables(job, sizeof(Own), may_be_large, [&]<typename Table>(const Table& table) {
      ++launches;
      const auto move =
          job.packs ? tiles::move<Own, Wire, true, Table> : tiles::move<Own, Wire, false, Table>;
      for (uint32_t tile = 0; tile < table.tiles; ++tile) {
        const uint32_t index = tiles::entry_of(table, tile);
        for (uint32_t thread = 0; thread < tiles::kThreads; ++thread) {
          if (!move(table, index, tile, thread) && table.non_finite != nullptr) {
            table.non_finite[index] = true;
          }
        }
      }
    });
  });
  return launches;
}

template <typename T>
std::byte* bytes_at(std::vector<T>& values, size_t index) {
  return reinterpret_cast<std::byte*>(values.data() + index);
}

// Extents of any length and alignment, with gaps between them that must stay as they are.
template <typename Own, typename Wire>
void check_round_trip(Number own, Number wire, size_t extent_count, size_t longest) {
  std::mt19937 random(extent_count);
  const double scale = std::is_integral_v<Own> ? 1 : 0.5;
  std::vector<Own> memory(extent_count * (longest + 20));
  for (Own& value : memory) value = static_cast<Own>(static_cast<float>(1 + (random() % 100)));
  std::vector<Own> expected_memory = memory;
  std::vector<Wire> expected_flat{static_cast<Wire>(7.0F)};
  std::vector<Extent> extents;
  for (size_t at = random() % 17; extents.size() < extent_count; at += random() % 17) {
    const size_t count = 1 + (random() % longest);
    extents.push_back({bytes_at(memory, at), count, expected_flat.size() - 1});
    for (const size_t end = at + count; at < end; ++at) {
      const auto scaled = static_cast<float>(static_cast<double>(memory[at]) * scale);
      expected_memory[at] = static_cast<Own>(scaled);
      expected_flat.push_back(static_cast<Wire>(scaled));
    }
    expected_flat.resize(expected_flat.size() + (random() % 17), expected_flat[0]);
  }
  expected_flat.push_back(expected_flat[0]);

  std::vector<Wire> flat(expected_flat.size(), expected_flat[0]);
  const int launches = run_on_host({true, own, wire, extents, bytes_at(flat, 1), scale});
  EXPECT_EQ(launches, (extent_count + tiles::kLargeTable - 1) / tiles::kLargeTable);
  EXPECT_TRUE(flat == expected_flat);
  EXPECT_EQ(run_on_host({false, own, wire, extents, bytes_at(flat, 1)}, /*may_be_large=*/false),
            (extent_count + tiles::kSmallTable - 1) / tiles::kSmallTable);
  EXPECT_TRUE(memory == expected_memory);
}

TEST(Tiles, PackAndUnpackEveryTypeAtEveryAlignment) {
  using enum Number;
  for (const auto& [count, longest] : {std::pair(1, 9), {30, 40'000}, {129, 50}, {1281, 5}}) {
    check_round_trip<float, float>(kFloat32, kFloat32, count, longest);
    check_round_trip<float, c10::Half>(kFloat32, kFloat16, count, longest);
    check_round_trip<float, c10::BFloat16>(kFloat32, kBFloat16, count, longest);
    check_round_trip<double, double>(kFloat64, kFloat64, count, longest);
    check_round_trip<c10::Half, c10::Half>(kFloat16, kFloat16, count, longest);
    check_round_trip<c10::BFloat16, c10::BFloat16>(kBFloat16, kBFloat16, count, longest);
    check_round_trip<uint8_t, uint8_t>(kUInt8, kUInt8, count, longest);
  }
}

TEST(Tiles, AnExtentThatJustSpillsIntoAnotherTileIsScaledInPlace) {
  for (size_t lead = 0; lead < 4; ++lead) {
    std::vector<float> values(4096 + lead, 2);
    const std::vector<Extent> extents{{bytes_at(values, lead), 4096}};
    run_on_host({.extents = extents, .scale = 0.25});
    EXPECT_EQ(std::ranges::count(values, 0.5F), 4096);
  }
}

TEST(Tiles, ExtentsThatAreNotFiniteAreFlaggedUnlessTheyHaveNoWeight) {
  std::vector<float> values(1500, 1);
  values[1400] = NAN;
  values[1300] = -INFINITY;
  std::vector<Extent> extents(values.size());
  for (size_t i = 0; i < values.size(); ++i) extents[i] = {bytes_at(values, i), 1, i};
  std::vector<float> flat(values.size(), 7);
  std::array<bool, 1500> flags{};
  PackJob job{
      .extents = extents, .flat = bytes_at(flat, 0), .scale = 0, .non_finite = flags.data()};
  run_on_host(job);
  EXPECT_EQ(std::ranges::count(flags, true), 0);
  EXPECT_EQ(flat, std::vector<float>(flat.size(), 0));
  job.scale = 1;
  run_on_host(job);
  EXPECT_EQ(std::ranges::count(flags, true), 2);
  EXPECT_TRUE(flags[1300] && flags[1400]);
}

TEST(Tiles, OtherCastsAreLeftToAten) {
  EXPECT_FALSE(
      tiles::with_types({.own = Number::kFloat64, .wire = Number::kFloat16}, [](auto, auto) {}));
}

}  // namespace
}  // namespace instep
