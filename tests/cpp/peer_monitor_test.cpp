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

struct PostOffice {
  explicit PostOffice(int size) : boxes(size), closed(size) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::deque<std::string>> boxes;
  std::vector<bool> closed;
};

class LocalCourier final : public Courier {
 public:
  LocalCourier(std::shared_ptr<PostOffice> post, int rank) : post_(std::move(post)), rank_(rank) {}

  bool send(int rank, const std::string& letter) override {
    const std::scoped_lock lock(post_->mutex);
    post_->boxes[rank].push_back(letter);
    post_->changed.notify_all();
    return !post_->closed[rank];
  }
  std::optional<std::string> receive() override {
    std::unique_lock lock(post_->mutex);
    auto& box = post_->boxes[rank_];
    post_->changed.wait(lock, [&] { return post_->closed[rank_] || !box.empty(); });
    if (post_->closed[rank_]) return std::nullopt;
    std::string letter = std::move(box.front());
    box.pop_front();
    return letter;
  }
  bool has_delivered(int rank) override {
    const std::scoped_lock lock(post_->mutex);
    return post_->boxes[rank].empty();
  }
  void close() override {
    const std::scoped_lock lock(post_->mutex);
    post_->closed[rank_] = true;
    post_->changed.notify_all();
  }

 private:
  const std::shared_ptr<PostOffice> post_;
  const int rank_;
};

struct Saving final : Interpreter {
  Whereabouts locate(uint64_t) override { return {.stack = "in save_checkpoint"}; }
  void check_interrupt(bool) override {}
};

// All ranks but the last wait for a round that the last never posts.
void wait_for_last_rank(Deadlines deadlines, const std::function<void(Vigil&)>& last,
                        const testing::Matcher<std::function<void()>>& outcome) {
  constexpr int kSize = 3;
  const auto post = std::make_shared<PostOffice>(kSize);
  std::latch done(kSize);
  on_ranks(kSize, [&](int rank) {
    Vigil vigil(std::make_shared<Watcher>(rank, std::vector<Member>(kSize, {"node", 1}),
                                          std::make_unique<LocalCourier>(post, rank),
                                          std::make_shared<Saving>()),
                deadlines, Log());
    const std::function<void()> wait = [&] {
      vigil.station().place = Place::kExchange;
      vigil.station().rounds = 1;
      for (const Seconds since = now();; vigil.still_waiting(since)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    };
    if (rank == kSize - 1) {
      last(vigil);
    } else {
      EXPECT_THAT(wait, outcome);
    }
    done.arrive_and_wait();
  });
}

TEST(Watcher, TheWaitingRanksLearnWhoLeft) {
  wait_for_last_rank(
      {30, 60}, [](Vigil& vigil) { vigil.leave("dropped the wrapper"); },
      ThrowsMessage<DesyncError>(HasSubstr("rank 2:    finished 0 steps, then dropped")));
}

TEST(Watcher, TheTimeoutShowsWhereTheLateRankIs) {
  wait_for_last_rank(
      {0.2, 1.5}, [](Vigil&) {},
      ThrowsMessage<PeerLostError>(HasSubstr("stack of rank 2:\n    in save_checkpoint")));
}

}  // namespace
}  // namespace instep
