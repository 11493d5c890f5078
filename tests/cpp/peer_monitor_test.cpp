#include <gmock/gmock.h>

#include <condition_variable>
#include <deque>
#include <latch>

#include "monitor/watchdog.h"
#include "ranks.h"

namespace instep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Queues {
  explicit Queues(int size) : boxes(size), closed(size) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::deque<std::string>> boxes;
  std::vector<bool> closed;
};

class LocalChannel final : public PeerChannel {
 public:
  LocalChannel(std::shared_ptr<Queues> post, int rank) : post_(std::move(post)), rank_(rank) {}

  bool send(int rank, const std::string& message) override {
    const std::scoped_lock lock(post_->mutex);
    post_->boxes[rank].push_back(message);
    post_->changed.notify_all();
    return !post_->closed[rank];
  }
  std::optional<std::string> receive() override {
    std::unique_lock lock(post_->mutex);
    auto& box = post_->boxes[rank_];
    post_->changed.wait(lock, [&] { return post_->closed[rank_] || !box.empty(); });
    if (post_->closed[rank_]) return std::nullopt;
    std::string message = std::move(box.front());
    box.pop_front();
    return message;
  }
  bool has_delivered(int rank) {
    const std::scoped_lock lock(post_->mutex);
    return post_->boxes[rank].empty();
  }
  void close() override {
    const std::scoped_lock lock(post_->mutex);
    post_->closed[rank_] = true;
    post_->changed.notify_all();
  }

 private:
  const std::shared_ptr<Queues> post_;
  const int rank_;
};

struct Saving final : Interpreter {
  StackInfo sample_stack(uint64_t) override { return {.stack = "in save_checkpoint"}; }
  void check_interrupt(bool) override {}
};

// All ranks but the last wait for a round that the last never posts.
void wait_for_last_rank(Deadlines deadlines, const std::function<void(Watchdog&)>& last,
                        const testing::Matcher<std::function<void()>>& outcome) {
  constexpr int kSize = 3;
  const auto post = std::make_shared<Queues>(kSize);
  std::latch done(kSize);
  on_ranks(kSize, [&](int rank) {
    Watchdog watchdog(std::make_shared<PeerMonitor>(
                          rank, std::vector<ProcessInfo>(kSize, {"node", 1}),
                          std::make_unique<LocalChannel>(post, rank), std::make_shared<Saving>()),
                      deadlines, Log());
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

std::unique_ptr<PeerMonitor> one_of_two(const std::shared_ptr<Queues>& queues, int rank) {
  return std::make_unique<PeerMonitor>(rank, std::vector<ProcessInfo>(2, {"node", 1}),
                                       std::make_unique<LocalChannel>(queues, rank),
                                       std::make_shared<Saving>());
}

TEST(PeerMonitor, ADiagnosisThatNamesThousandsOfRanksArrives) {
  const auto queues = std::make_shared<Queues>(2);
  const auto sender = one_of_two(queues, 0);
  const auto receiver = one_of_two(queues, 1);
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
  auto receiver = one_of_two(queues, 1);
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
