#include "model/manifest.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace instep {
namespace {

using testing::HasSubstr;
using testing::Not;

TensorEntry entry(const std::string& name, int64_t rows = 10) {
  return {name, {rows, 512}, {512, 1}, "float32", "cpu", "Strided", true};
}

std::vector<Manifest> replicas(size_t size) {
  return std::vector<Manifest>(size, {{entry("body"), entry("head")}, {entry("mean")}, {}});
}

TEST(Manifest, ReplicasAgree) {
  const Comparison result = compare(replicas(3));
  EXPECT_EQ(result.error + result.warning, "");
}

TEST(Manifest, AMismatchShowsRanksAndValues) {
  auto all = replicas(8);
  all[3].params[1] = entry("head", 12);
  const Comparison result = compare(all);
  EXPECT_THAT(result.error,
              HasSubstr("  head appears not to match sizes of the same param in process 0\n"
                        "    ranks 0-2, 4-7: [10, 512]\n"
                        "    rank 3:         [12, 512]\n"));
  EXPECT_EQ(result.ranks, Ranks{3});
  EXPECT_EQ(result.names, std::vector<std::string>{"head"});
}

TEST(Manifest, EveryFieldChangesTheDigestAndIsNamed) {
  const std::vector<std::pair<std::string, std::function<void(Manifest&)>>> changes{
      {"strides", [](Manifest& m) { m.params[0].strides = {1, 10}; }},
      {"dtype", [](Manifest& m) { m.params[0].dtype = "float16"; }},
      {"device type", [](Manifest& m) { m.params[0].device_type = "cuda"; }},
      {"layout", [](Manifest& m) { m.params[0].layout = "Sparse"; }},
      {"requires_grad", [](Manifest& m) { m.params[0].requires_grad = false; }},
      {"different order", [](Manifest& m) { std::swap(m.params[0], m.params[1]); }},
      {"same buffer", [](Manifest& m) { m.buffers[0].sizes[0] = 3; }},
      {"setting cap", [](Manifest& m) { m.settings.push_back({"cap", "1"}); }}};
  for (const auto& [words, change] : changes) {
    auto all = replicas(2);
    change(all[1]);
    EXPECT_NE(digest(all[0]), digest(all[1])) << words;
    EXPECT_THAT(compare(all).error, HasSubstr(words));
  }
}

TEST(Manifest, StridesThatAddressNothingDoNotCount) {
  std::vector<Manifest> all(2, {{entry("row", 1), entry("empty", 0)}, {}, {}});
  all[1].params[0].strides[0] = 1;
  all[1].params[1].strides = {3, 4};
  EXPECT_EQ(digest(all[0]), digest(all[1]));
  EXPECT_EQ(compare(all).error, "");
}

TEST(Manifest, AMissingLayerDoesNotImplicateTheOnesAfterIt) {
  auto all = replicas(2);
  all[1].params.insert(all[1].params.begin(), entry("extra", 3));
  EXPECT_THAT(compare(all).error, HasSubstr("extra is missing on some ranks"));
  EXPECT_THAT(compare(all).error, Not(HasSubstr("head")));
}

TEST(Manifest, OtherNamesAreOnlyAWarning) {
  auto all = replicas(2);
  all[1].params[0].name = "trunk";
  EXPECT_EQ(compare(all).error, "");
  EXPECT_THAT(compare(all).warning, HasSubstr("rank 1: trunk"));
}

TEST(Manifest, ManyDifferencesOnManyRanksFitAScreen) {
  std::vector<Manifest> all(1024);
  for (int rank = 0; rank < 1024; ++rank) {
    for (int i = 0; i < 100; ++i) all[rank].params.push_back(entry(cat("p", i), 2 + (rank % 2)));
  }
  const std::string error = compare(all).error;
  EXPECT_THAT(error, HasSubstr("and 92 more differences"));
  EXPECT_LT(std::ranges::count(error, '\n'), 40);
}

}  // namespace
}  // namespace instep
