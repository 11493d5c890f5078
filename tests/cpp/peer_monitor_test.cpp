#include <gmock/gmock.h>

#include <latch>

#include "local_monitor.h"
#include "monitor/watchdog.h"
#include "ranks.h"

namespace instep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// All ranks but the last wait for a round that the last never posts.
void wait_for_last_rank(Deadlines deadlines, const std::function<void(Watchdog&)>& last,
                        const testing::Matcher<std::function<void()>>& outcome) {
  constexpr int kSize = 3;
  const auto post = std::make_shared<Queues>(kSize);
  std::latch done(kSize);
  on_ranks(kSize, [&](int rank) {
    Watchdog watchdog(local_monitor(post, rank), deadlines, Log());
    const std::function<void()> wait = [&] {
      watchdog.progress().activity = Activity::kExchange;
      watchdog.progress().rounds = 1;
      for (const Seconds since = now();; watchdog.still_waiting(since)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    };
    if (rank == kSize - 1) {
      last(watchdog);
    } else {
      EXPECT_THAT(wait, outcome);
    }
    done.arrive_and_wait();
  });
}

TEST(PeerMonitor, ADiagnosisThatNamesThousandsOfRanksArrives) {
  const auto queues = std::make_shared<Queues>(2);
  const auto sender = local_monitor(queues, 0);
  const auto receiver = local_monitor(queues, 1);
  sender->announce(0, {.message = "many were lost", .ranks = Ranks(5000, 1)});
  for (const Seconds since = now(); !receiver->diagnosis(0) && now() - since < 30;) {
    std::this_thread::yield();
  }
  EXPECT_EQ(receiver->diagnosis(0).value_or(Diagnosis()).message, "many were lost");
}

TEST(PeerMonitor, AMessageThatIsCutShortDoesNotEndTheProcess) {
  const auto queues = std::make_shared<Queues>(2);
  LocalChannel sender(queues, 0);
  sender.send(1, "x");
  auto receiver = local_monitor(queues, 1);
  for (const Seconds since = now(); !sender.has_delivered(1) && now() - since < 30;) {
    std::this_thread::yield();
  }
  EXPECT_TRUE(sender.has_delivered(1));
  receiver.reset();  // joins the thread, whose uncaught exception would have been std::terminate
}

TEST(PeerMonitor, TheWaitingRanksLearnWhoLeft) {
  wait_for_last_rank(
      {30, 60}, [](Watchdog& watchdog) { watchdog.leave("dropped the wrapper"); },
      ThrowsMessage<DesyncError>(HasSubstr("rank 2:    finished 0 steps, then dropped")));
}

TEST(PeerMonitor, TheTimeoutShowsWhereTheLateRankIs) {
  wait_for_last_rank(
      {0.2, 1.5}, [](Watchdog&) {},
      ThrowsMessage<PeerLostError>(HasSubstr("stack of rank 2:\n    in save_checkpoint")));
}

}  // namespace
}  // namespace instep
