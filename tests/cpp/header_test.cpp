#include "comm/header.h"

#include <gmock/gmock.h>

namespace instep {
namespace {

constexpr Header kBegin{.kind = OpKind::kBegin};
constexpr Header kJoined{.kind = OpKind::kShadow, .flags = Header::kJoined};

TEST(Header, FollowersGoAlongWithAStepButNotWithAnAudit) {
  EXPECT_TRUE(have_one_kind({kJoined, kBegin}));
  EXPECT_EQ(leader_of({kJoined, kBegin}), 1);
  EXPECT_FALSE(have_one_kind({kJoined, {.kind = OpKind::kVerify}}));
}

TEST(Header, DifferentPurposesAreShownSideBySide) {
  const Headers headers{kBegin, {.kind = OpKind::kBuffers}};
  EXPECT_FALSE(have_one_kind(headers));
  EXPECT_THAT(describe_kinds(headers, 3),
              testing::HasSubstr("rank 0: averaging gradients in a backward\n"
                                 "  rank 1: syncing buffers before a forward"));
}

TEST(Header, AJoinedRankCountsOnlyAmongUnweightedRanks) {
  EXPECT_EQ(weights_of({kBegin, kJoined}).of(0), 0.5);
  const Header weighted{.kind = OpKind::kBegin, .flags = Header::kWeighted, .weight = 30};
  EXPECT_EQ(weights_of({weighted, kJoined}).of(0), 1);
  EXPECT_TRUE(weights_of({kJoined, kJoined}).nobody_counts());
}

}  // namespace
}  // namespace instep
