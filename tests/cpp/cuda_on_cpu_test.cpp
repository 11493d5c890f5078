// The CUDA kernels themselves, compiled for the host against a stand-in for the runtime.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <memory>
#include <random>

#include "kernels/pack.cu"  // NOLINT(bugprone-suspicious-include)

namespace {

struct Runtime {
  int driver = 13000;
  int device = 0;
  int device_without_image = -1;
  bool runs_grids = true;
  cudaError_t result = cudaSuccess;
  int launches = 0;
} runtime;

}  // namespace

cudaError_t cudaSetDevice(int device) {
  if (device >= 2) return cudaErrorInvalidDevice;
  runtime.device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = runtime.driver;
  return cudaSuccess;
}

bool cuda_on_cpu::has_kernel_image() {
  return runtime.device != runtime.device_without_image;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the simulator's keeps it
cudaError_t cuda_on_cpu::enqueue(cudaStream_t, std::function<void()> grid) {
  ++runtime.launches;
  if (runtime.runs_grids) grid();
  return runtime.result;
}

namespace instep {
namespace {

constexpr int kOldDriver = 12000;

class Kernels : public testing::Test {
 protected:
  void SetUp() override { runtime = {}; }
};

size_t launches_of(const PackJob& job) {
  EXPECT_TRUE(launch(job, nullptr));
  return std::exchange(runtime.launches, 0);
}

template <typename T>
std::byte* bytes_at(std::vector<T>& values, size_t index) {
  return reinterpret_cast<std::byte*>(values.data() + index);
}

// An extent's place: how many numbers lie before it in its own memory and in the flat buffer.
struct Place {
  size_t count;
  size_t own_gap;
  size_t flat_gap;
};

// Each extent ends where its allocation does, so the sanitizer sees any access beyond it. The gaps
// must stay as they are.
template <typename Own, typename Wire>
void check_round_trip(Number own, Number wire, const std::vector<Place>& places) {
  std::mt19937 random(places.size());
  const double scale = std::is_integral_v<Own> ? 1 : 0.5;
  const auto gap = static_cast<Wire>(7.0F);
  std::vector<std::vector<Own>> memory;
  std::vector<std::vector<Own>> expected_memory;
  std::vector<Wire> expected_flat;
  std::vector<Extent> extents;
  for (const auto [count, own_gap, flat_gap] : places) {
    auto& values = memory.emplace_back(own_gap + count);
    for (Own& value : values) value = static_cast<Own>(static_cast<float>(1 + (random() % 100)));
    auto& expected = expected_memory.emplace_back(values);
    expected_flat.resize(expected_flat.size() + flat_gap, gap);
    extents.push_back({bytes_at(values, own_gap), count, expected_flat.size()});
    for (size_t at = own_gap; at < values.size(); ++at) {
      const auto scaled = static_cast<float>(static_cast<double>(values[at]) * scale);
      expected[at] = static_cast<Own>(scaled);
      expected_flat.push_back(static_cast<Wire>(scaled));
    }
  }
  const size_t table = runtime.driver == kOldDriver ? tiles::kSmallTable : tiles::kLargeTable;
  const size_t launches = (places.size() + table - 1) / table;
  std::vector<Wire> flat(expected_flat.size(), gap);
  EXPECT_EQ(launches_of({true, own, wire, extents, bytes_at(flat, 0), scale}), launches);
  EXPECT_TRUE(flat == expected_flat);
  EXPECT_EQ(launches_of({false, own, wire, extents, bytes_at(flat, 0)}), launches);
  EXPECT_TRUE(memory == expected_memory);
}

// `places_for` gets the number of lanes in a vector.
template <typename PlacesFor>
void check_every_pair(PlacesFor places_for) {
  using enum Number;
  check_round_trip<float, float>(kFloat32, kFloat32, places_for(4));
  check_round_trip<float, c10::Half>(kFloat32, kFloat16, places_for(4));
  check_round_trip<float, c10::BFloat16>(kFloat32, kBFloat16, places_for(4));
  check_round_trip<double, double>(kFloat64, kFloat64, places_for(2));
  check_round_trip<c10::Half, c10::Half>(kFloat16, kFloat16, places_for(8));
  check_round_trip<c10::BFloat16, c10::BFloat16>(kBFloat16, kBFloat16, places_for(8));
  check_round_trip<uint8_t, uint8_t>(kUInt8, kUInt8, places_for(16));
}

std::vector<Place> short_extents(size_t count) {
  std::vector<Place> places(count);
  for (size_t i = 0; i < count; ++i) places[i] = {1 + (i % 5), i % 3, i % 2};
  return places;
}

TEST_F(Kernels, MoveEveryTypeWithEveryLeadAndTail) {
  check_every_pair([](size_t lanes) {
    std::vector<Place> places;
    for (size_t lead = 0; lead < lanes; ++lead) {
      for (size_t tail = 0; tail < lanes; ++tail) places.push_back({(2 * lanes) + tail, lead, 0});
    }
    return places;
  });
}

TEST_F(Kernels, MoveEveryTypeAtEveryAlignmentInTheFlatBuffer) {
  check_every_pair([](size_t lanes) { return std::vector<Place>(2 * lanes, {4 * lanes, 0, 1}); });
}

TEST_F(Kernels, MoveExtentsThatEndAroundATilesEnd) {
  check_every_pair([](size_t lanes) {
    const size_t tile = lanes * tiles::kThreads * tiles::kVectorsPerThread;
    return std::vector<Place>{
        {tile - 1, 0, 0}, {tile, 0, 1}, {tile, 1, 0}, {tile + 1, 0, 3}, {(2 * tile) + 5, 1, 1}};
  });
}

TEST_F(Kernels, MoveEveryTypeWithEitherTable) {
  for (const size_t count : {1U, tiles::kSmallTable + 1}) {
    check_every_pair([&](size_t) { return short_extents(count); });
  }
}

TEST_F(Kernels, FillTablesToTheirEndsWithinEachDriversLimit) {
  for (const int driver : {runtime.driver, kOldDriver}) {
    runtime.driver = driver;
    for (const size_t count : {tiles::kSmallTable, tiles::kLargeTable, tiles::kLargeTable + 1}) {
      check_round_trip<double, double>(Number::kFloat64, Number::kFloat64, short_extents(count));
    }
  }
}

TEST_F(Kernels, TheLargestJobIsWithinTheLimitsOfALaunch) {
  runtime.runs_grids = false;
  std::vector<double> values(2);
  const std::vector<Extent> extents(tiles::kLargeTable, {bytes_at(values, 1), kLongestExtent});
  EXPECT_EQ(launches_of({true, Number::kFloat64, Number::kFloat64, extents}), 1);
  EXPECT_EQ(launches_of({}), 0);
}

TEST_F(Kernels, AnExtentThatJustSpillsIntoAnotherTileIsScaledInPlace) {
  for (size_t lead = 0; lead < 4; ++lead) {
    std::vector<float> values(4096 + lead, 2);
    const std::vector<Extent> extents{{bytes_at(values, lead), 4096}};
    launches_of({.extents = extents, .scale = 0.25});
    EXPECT_EQ(std::ranges::count(values, 0.5F), 4096);
  }
}

TEST_F(Kernels, ExtentsThatAreNotFiniteAreFlaggedUnlessTheyHaveNoWeight) {
  std::vector<float> values(1300, 1);
  values[1290] = NAN;
  values[100] = -INFINITY;
  std::vector<Extent> extents(values.size());
  for (size_t i = 0; i < values.size(); ++i) extents[i] = {bytes_at(values, i), 1, i};
  std::vector<float> flat(values.size(), 7);
  std::array<bool, 1300> flags{};
  PackJob job{
      .extents = extents, .flat = bytes_at(flat, 0), .scale = 0, .non_finite = flags.data()};
  launches_of(job);
  EXPECT_EQ(std::ranges::count(flags, true), 0);
  EXPECT_EQ(flat, std::vector<float>(flat.size(), 0));
  job.scale = 1;
  launches_of(job);
  EXPECT_EQ(std::ranges::count(flags, true), 2);
  EXPECT_TRUE(flags[100] && flags[1290]);
}

TEST_F(Kernels, OtherCastsAndCardsAreLeftToAten) {
  std::vector<double> values(1);
  const std::vector<Extent> extents{{bytes_at(values, 0), 1}};
  EXPECT_FALSE(launch({true, Number::kFloat64, Number::kFloat16, extents}, nullptr));
  EXPECT_EQ(runtime.launches, 0);
  runtime.device_without_image = 1;
  EXPECT_TRUE(has_kernels_for(0));
  EXPECT_FALSE(has_kernels_for(1));
  EXPECT_FALSE(has_kernels_for(2));
}

TEST_F(Kernels, ALaunchThatFailsIsAnError) {
  runtime.result = cudaErrorInvalidResourceHandle;
  std::vector<float> values(1);
  const std::vector<Extent> extents{{bytes_at(values, 0), 1}};
  EXPECT_THAT([&] { launch({.extents = extents}, nullptr); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("invalid resource handle")));
}

}  // namespace
}  // namespace instep
