#include "monitor/diagnose.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace instep {
namespace {

using testing::HasSubstr;

constexpr Standing kWaiting{.place = Place::kExchange, .steps = 4, .rounds = 9, .awaited = 9};
constexpr Standing kBehind{.steps = 4, .rounds = 8};

// Rank 0 waits in step 5, and so does everybody else.
Evidence all_waiting(int size) {
  Evidence evidence{.mine = {{kWaiting}, {.issued = {{"0", 2}}}}};
  for (int rank = 0; rank < size; ++rank) {
    evidence.witnesses.push_back({.member = {cat("node", rank / 8), 100 + rank},
                                  .is_silent = false,
                                  .latest = std::make_shared<Report>(evidence.mine)});
  }
  return evidence;
}

void answers(Witness& witness, const Report& report) {
  witness.previous = witness.latest = std::make_shared<Report>(report);
}

void leaves(Witness& witness, const Standing& standing) {
  witness.farewell = std::make_shared<Farewell>(Farewell{"exited", false, {{standing}, {}}});
  witness.is_gone = true;
}

Report in_barrier(const std::string& group, uint64_t issued) {
  return {{kBehind}, {false, "train.py:7", "barrier", group, {{group, issued}}}};
}

Verdict or_nothing(const std::optional<Verdict>& verdict) {
  return verdict.value_or(Verdict{});
}

TEST(Judge, ADeadRankIsNamedWithHostPidAndStep) {
  Evidence evidence = all_waiting(3);
  evidence.witnesses[1] = {.member = {"node0", 101}, .is_gone = true};
  leaves(evidence.witnesses[2], kBehind);  // it only noticed first
  const Verdict verdict = or_nothing(judge_absence(evidence));
  EXPECT_TRUE(verdict.is_loss);
  EXPECT_EQ(verdict.ranks, Ranks{1});
  EXPECT_THAT(verdict.message,
              HasSubstr("rank 1 (host node0, pid 101) was last seen after step 4"));
}

TEST(Judge, ARankThatStandsStillAfterAStrayCollectiveIsADeadlock) {
  Evidence evidence = all_waiting(2);
  Standing standing = kBehind;
  answers(evidence.witnesses[1], {{standing}, {.stack = "loss.item()"}});
  EXPECT_FALSE(judge_foreign_collective(evidence));
  standing.collectives = 1;
  answers(evidence.witnesses[1], {{standing}, {.stack = "loss.item()"}});
  EXPECT_THAT(or_nothing(judge_foreign_collective(evidence)).message,
              HasSubstr("rank 1: blocked behind a collective that the others have not issued"));
}

TEST(Judge, SilenceIsNotDeath) {
  Evidence evidence = all_waiting(2);
  evidence.witnesses[1].is_silent = true;
  EXPECT_FALSE(judge_absence(evidence));
  EXPECT_THAT(describe_delay(evidence, 60).message, HasSubstr("does not answer"));
}

TEST(Judge, LeavingIsAFaultOnlyBeforeDoingOnesPart) {
  Evidence evidence = all_waiting(3);
  leaves(evidence.witnesses[1], {.steps = 5, .rounds = 9});
  EXPECT_FALSE(judge_absence(evidence));
  leaves(evidence.witnesses[1], kBehind);
  EXPECT_THAT(or_nothing(judge_absence(evidence)).message,
              HasSubstr("finished 4 steps, then exited"));
}

TEST(Judge, ACollectiveIsADeadlockOnlyIfThisRankOwesIt) {
  Evidence evidence = all_waiting(2);
  answers(evidence.witnesses[1], in_barrier("0", 3));
  EXPECT_THAT(or_nothing(judge_foreign_collective(evidence)).message,
              HasSubstr("blocked in torch.distributed.barrier"));
  evidence.witnesses[1].previous = nullptr;
  EXPECT_FALSE(judge_foreign_collective(evidence)) << "seen there only once";
  answers(evidence.witnesses[1], in_barrier("0", 2));
  EXPECT_FALSE(judge_foreign_collective(evidence)) << "we have issued it too";
  answers(evidence.witnesses[1], in_barrier("others", 3));
  EXPECT_FALSE(judge_foreign_collective(evidence)) << "we are not in its group";
}

TEST(Judge, WrappersCrossOnlyOnOneThread) {
  Evidence evidence = all_waiting(2);
  Standing elsewhere{.wrapper = 1, .place = Place::kExchange, .rounds = 1, .awaited = 1};
  answers(evidence.witnesses[1], {{kBehind, elsewhere}, {}});
  EXPECT_THAT(or_nothing(judge_crossed_wrappers(evidence)).message, HasSubstr("of wrapper 2"));
  EXPECT_EQ(or_nothing(judge_crossed_wrappers(evidence)).also_ends, std::vector<WrapperId>{1});
  elsewhere.thread = 7;
  answers(evidence.witnesses[1], {{kBehind, elsewhere}, {}});
  EXPECT_FALSE(judge_crossed_wrappers(evidence));
}

TEST(Judge, AMessageAboutAThousandRanksFitsAScreen) {
  Evidence evidence = all_waiting(1024);
  for (int rank = 1; rank < 1024; rank += 2) {
    answers(evidence.witnesses[rank], {{kBehind}, {.stack = cat("line ", rank)}});
  }
  const Verdict slow = describe_delay(evidence, 60);
  for (int rank = 1; rank < 1024; rank += 2) evidence.witnesses[rank].is_gone = true;
  for (const Verdict& verdict : {slow, or_nothing(judge_absence(evidence))}) {
    EXPECT_EQ(verdict.ranks.size(), 512);
    EXPECT_LT(std::ranges::count(verdict.message, '\n'), 24);
    EXPECT_LT(verdict.message.size(), 1500);
  }
}

}  // namespace
}  // namespace instep
