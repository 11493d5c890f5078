#include "comm/header.h"

#include <gmock/gmock.h>

namespace instep {
namespace {

constexpr Header kBegin{.purpose = Purpose::kBegin};
constexpr Header kJoined{.purpose = Purpose::kFollow, .flags = Header::kJoined};

TEST(Header, FollowersGoAlongWithAStepButNotWithAnAudit) {
  EXPECT_TRUE(have_one_purpose({kJoined, kBegin}));
  EXPECT_EQ(leader_of({kJoined, kBegin}), 1);
  EXPECT_FALSE(have_one_purpose({kJoined, {.purpose = Purpose::kAudit}}));
}

TEST(Header, DifferentPurposesAreShownSideBySide) {
  const Headers headers{kBegin, {.purpose = Purpose::kBuffers}};
  EXPECT_FALSE(have_one_purpose(headers));
  EXPECT_THAT(describe_purposes(headers, 3),
              testing::HasSubstr("rank 0: averaging gradients in a backward\n"
                                 "  rank 1: syncing buffers before a forward"));
}

TEST(Header, AJoinedRankCountsOnlyAmongUnweightedRanks) {
  EXPECT_EQ(shares_of({kBegin, kJoined}).of(0), 0.5);
  const Header weighted{.purpose = Purpose::kBegin, .flags = Header::kWeighted, .weight = 30};
  EXPECT_EQ(shares_of({weighted, kJoined}).of(0), 1);
  EXPECT_TRUE(shares_of({kJoined, kJoined}).nobody_counts());
}

}  // namespace
}  // namespace instep
