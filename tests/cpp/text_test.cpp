#include "base/text.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/logger.h"

namespace instep {
namespace {

TEST(Text, RanksAreNamedInRuns) {
  EXPECT_EQ(name_ranks({3}), "rank 3");
  EXPECT_EQ(name_ranks({0, 1, 2, 4, 6, 7}), "ranks 0-2, 4, 6-7");
}

TEST(Text, ManyRunsAreCutWithACount) {
  Ranks even;
  for (int rank = 0; rank < 1024; rank += 2) even.push_back(rank);
  EXPECT_EQ(name_ranks(even), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 504 more");
}

TEST(Text, TheMinorityIsOutsideTheLargestGroup) {
  EXPECT_EQ(minority_ranks(group_ranks({"a", "b", "b", "", "c"})), (Ranks{0, 4}));
  EXPECT_EQ(minority_ranks(group_ranks({"a", "b"})), Ranks{1});
}

TEST(Text, ATableIsAlignedAndBounded) {
  EXPECT_EQ(format_by_rank(group_ranks({"a", "a", "b"}), " "), " ranks 0-1: a\n rank 2:    b\n");
  std::vector<std::string> distinct(1024);
  for (size_t rank = 0; rank < distinct.size(); ++rank) distinct[rank] = cat(rank);
  const std::string table = format_by_rank(group_ranks(distinct), "");
  EXPECT_EQ(std::ranges::count(table, '\n'), 7);
  EXPECT_TRUE(table.ends_with("and 1018 more values\n"));
}

struct Recorder final : Logger {
  void record(const Event& event) override { events.push_back(event); }
  bool wants_steps() const override { return true; }
  std::vector<Event> events;
};

TEST(Log, RecordsAnErrorBeforeThrowingAndHoldsItsLoggerWeakly) {
  auto logger = std::make_shared<Recorder>();
  const Log log(logger);
  EXPECT_THROW(log.raise<MismatchError>("mismatch", "differs"), MismatchError);
  ASSERT_EQ(logger->events.size(), 1);
  EXPECT_EQ(logger->events[0].message, "differs");
  EXPECT_EQ(logger.use_count(), 1);
  logger.reset();
  EXPECT_FALSE(log.wants_steps());
  EXPECT_THROW(log.raise("argument", "bad"), Error);
}

}  // namespace
}  // namespace instep
