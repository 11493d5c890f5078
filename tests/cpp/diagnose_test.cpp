#include "monitor/diagnose.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace instep {
namespace {

using testing::HasSubstr;

constexpr Progress kWaiting{.activity = Activity::kExchange, .steps = 4, .rounds = 9, .awaited = 9};
constexpr Progress kBehind{.steps = 4, .rounds = 8};

// Rank 0 waits in step 5, and so does everybody else.
GroupStatus all_waiting(int size) {
  GroupStatus status{.mine = {{kWaiting}, {.issued = {{"0", 2}}}}};
  for (int rank = 0; rank < size; ++rank) {
    status.peers.push_back({.process = {cat("node", rank / 8), 100 + rank},
                            .is_silent = false,
                            .latest = std::make_shared<Report>(status.mine)});
  }
  return status;
}

void answers(PeerStatus& peer, const Report& report) {
  peer.previous = peer.latest = std::make_shared<Report>(report);
}

void leaves(PeerStatus& peer, const Progress& progress) {
  peer.exit_notice = std::make_shared<ExitNotice>(ExitNotice{"exited", false, {{progress}, {}}});
  peer.is_gone = true;
}

Report in_barrier(const std::string& group, uint64_t issued) {
  return {{kBehind}, {false, "train.py:7", "barrier", group, {{group, issued}}}};
}

Diagnosis or_nothing(const std::optional<Diagnosis>& diagnosis) {
  return diagnosis.value_or(Diagnosis{});
}

TEST(Diagnose, ADeadRankIsNamedWithHostPidAndStep) {
  GroupStatus status = all_waiting(3);
  status.peers[1] = {.process = {"node0", 101}, .is_gone = true};
  leaves(status.peers[2], kBehind);  // it only noticed first
  const Diagnosis diagnosis = or_nothing(diagnose_absence(status));
  EXPECT_TRUE(diagnosis.is_loss);
  EXPECT_EQ(diagnosis.ranks, Ranks{1});
  EXPECT_THAT(diagnosis.message,
              HasSubstr("rank 1 (host node0, pid 101) was last seen after step 4"));
}

TEST(Diagnose, ARankThatStandsStillAfterAStrayCollectiveIsADeadlock) {
  GroupStatus status = all_waiting(2);
  Progress progress = kBehind;
  answers(status.peers[1], {{progress}, {.stack = "loss.item()"}});
  EXPECT_FALSE(diagnose_foreign_collective(status));
  progress.collectives = 1;
  answers(status.peers[1], {{progress}, {.stack = "loss.item()"}});
  EXPECT_THAT(or_nothing(diagnose_foreign_collective(status)).message,
              HasSubstr("rank 1: blocked behind a collective that the others have not issued"));
}

TEST(Diagnose, SilenceIsNotDeath) {
  GroupStatus status = all_waiting(2);
  status.peers[1].is_silent = true;
  EXPECT_FALSE(diagnose_absence(status));
  EXPECT_THAT(describe_delay(status, 60).message, HasSubstr("does not answer"));
}

TEST(Diagnose, LeavingIsAFaultOnlyBeforeDoingOnesPart) {
  GroupStatus status = all_waiting(3);
  leaves(status.peers[1], {.steps = 5, .rounds = 9});
  EXPECT_FALSE(diagnose_absence(status));
  leaves(status.peers[1], kBehind);
  EXPECT_THAT(or_nothing(diagnose_absence(status)).message,
              HasSubstr("finished 4 steps, then exited"));
}

TEST(Diagnose, ACollectiveIsADeadlockOnlyIfThisRankOwesIt) {
  GroupStatus status = all_waiting(2);
  answers(status.peers[1], in_barrier("0", 3));
  EXPECT_THAT(or_nothing(diagnose_foreign_collective(status)).message,
              HasSubstr("blocked in torch.distributed.barrier"));
  status.peers[1].previous = nullptr;
  EXPECT_FALSE(diagnose_foreign_collective(status)) << "seen there only once";
  answers(status.peers[1], in_barrier("0", 2));
  EXPECT_FALSE(diagnose_foreign_collective(status)) << "we have issued it too";
  answers(status.peers[1], in_barrier("others", 3));
  EXPECT_FALSE(diagnose_foreign_collective(status)) << "we are not in its group";
}

TEST(Diagnose, WrappersCrossOnlyOnOneThread) {
  GroupStatus status = all_waiting(2);
  Progress elsewhere{.wrapper = 1, .activity = Activity::kExchange, .rounds = 1, .awaited = 1};
  answers(status.peers[1], {{kBehind, elsewhere}, {}});
  EXPECT_THAT(or_nothing(diagnose_crossed_wrappers(status)).message, HasSubstr("of wrapper 2"));
  EXPECT_EQ(or_nothing(diagnose_crossed_wrappers(status)).also_ends, std::vector<WrapperId>{1});
  elsewhere.thread = 7;
  answers(status.peers[1], {{kBehind, elsewhere}, {}});
  EXPECT_FALSE(diagnose_crossed_wrappers(status));
}

TEST(Diagnose, AnotherBusyThreadMayYetMakeTheMissingCall) {
  const Progress elsewhere{
      .wrapper = 1, .activity = Activity::kExchange, .rounds = 1, .awaited = 1};
  const Report crossed{{kBehind, elsewhere}, {}};
  for (Report theirs : {crossed, in_barrier("0", 3)}) {
    GroupStatus status = all_waiting(2);
    const auto is_deadlock = [&] {
      answers(status.peers[1], theirs);
      return diagnose_crossed_wrappers(status) || diagnose_foreign_collective(status);
    };
    EXPECT_TRUE(is_deadlock());
    theirs.stack_info.has_other_threads = true;
    EXPECT_FALSE(is_deadlock());
    std::swap(theirs.stack_info.has_other_threads, status.mine.stack_info.has_other_threads);
    EXPECT_FALSE(is_deadlock());
  }
}

TEST(Diagnose, ABlockedCollectiveShowsTheCallOfEachMember) {
  GroupStatus status = all_waiting(4);
  status.mine = in_barrier("0", 3);
  answers(status.peers[2], in_barrier("0", 3));
  answers(status.peers[3], in_barrier("others", 1));
  const Diagnosis diagnosis = or_nothing(describe_blocked_collective(status, 60));
  EXPECT_EQ(diagnosis.ranks, Ranks{1});
  EXPECT_THAT(diagnosis.message, HasSubstr("ranks 0, 2: has issued 3 collectives, and is in"));
  EXPECT_THAT(diagnosis.message, HasSubstr("has issued 2 collectives, and is not in"));
  EXPECT_THAT(diagnosis.message, testing::Not(HasSubstr("rank 3")));
}

TEST(Diagnose, StandingStillOutsideACollectiveCountsOnlyAheadOfAPeer) {
  GroupStatus status = all_waiting(2);
  EXPECT_FALSE(describe_blocked_collective(status, 60));
  status.mine.stack_info.issued = {{"0", 3}};
  EXPECT_EQ(or_nothing(describe_blocked_collective(status, 60)).ranks, Ranks{1});
}

TEST(Diagnose, AMessageAboutAThousandRanksFitsAScreen) {
  GroupStatus status = all_waiting(1024);
  for (int rank = 1; rank < 1024; rank += 2) {
    answers(status.peers[rank], {{kBehind}, {.stack = cat("line ", rank)}});
  }
  const Diagnosis slow = describe_delay(status, 60);
  for (int rank = 1; rank < 1024; rank += 2) status.peers[rank].is_gone = true;
  for (const Diagnosis& diagnosis : {slow, or_nothing(diagnose_absence(status))}) {
    EXPECT_EQ(diagnosis.ranks.size(), 512);
    EXPECT_LT(std::ranges::count(diagnosis.message, '\n'), 24);
    EXPECT_LT(diagnosis.message.size(), 1500);
  }
}

}  // namespace
}  // namespace instep
