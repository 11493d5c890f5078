// Headers and monitors at scale: hosts of 8 ranks, with each rank a thread and the network a queue.
#include <gmock/gmock.h>

#include <bit>
#include <latch>
#include <map>

#include "comm/header.h"
#include "local_monitor.h"
#include "monitor/watchdog.h"
#include "ranks.h"
#include "transport/hierarchical/bruck_control.h"
#include "transport/hierarchical/hierarchical_control.h"
#include "transport/shm/shm_peer_channel.h"

namespace instep {
namespace {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr int kHosts = 5;
#else
constexpr int kHosts = 128;
#endif
constexpr int kOnHost = 8;
constexpr int kRanks = kHosts * kOnHost;

// A queue from each rank to each other.
struct Wires {
  struct Inbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<int, std::deque<std::string>> by_sender;
    bool is_closed = false;
    std::atomic<int> received = 0;
  };

  explicit Wires(int size) : inboxes(size) {}

  std::vector<Inbox> inboxes;
};

class LocalPointToPoint final : public PointToPoint {
 public:
  LocalPointToPoint(Wires& wires, int rank) : wires_(wires), rank_(rank) {}

  std::string send_receive(std::string_view message, int to, int from) override {
    {
      const std::scoped_lock lock(wires_.inboxes[to].mutex);
      wires_.inboxes[to].by_sender[rank_].emplace_back(message);
      wires_.inboxes[to].changed.notify_all();
    }
    Wires::Inbox& mine = wires_.inboxes[rank_];
    std::unique_lock lock(mine.mutex);
    mine.changed.wait(lock, [&] { return mine.is_closed || !mine.by_sender[from].empty(); });
    if (mine.is_closed) throw Error("the wire was cut.");
    ++mine.received;
    std::string received = std::move(mine.by_sender[from].front());
    mine.by_sender[from].pop_front();
    return received;
  }
  void close() override {
    const std::scoped_lock lock(wires_.inboxes[rank_].mutex);
    wires_.inboxes[rank_].is_closed = true;
    wires_.inboxes[rank_].changed.notify_all();
  }

 private:
  Wires& wires_;
  const int rank_;
};

std::unique_ptr<BruckControl> bruck_on(Wires& wires, int rank) {
  return std::make_unique<BruckControl>(std::make_unique<LocalPointToPoint>(wires, rank), rank,
                                        wires.inboxes.size());
}

class CountedChannel final : public PeerChannel {
 public:
  CountedChannel(std::unique_ptr<PeerChannel> channel, std::atomic<int>& sent)
      : channel_(std::move(channel)), sent_(sent) {}

  bool send(int rank, const std::string& message) override {
    ++sent_;
    return channel_->send(rank, message);
  }
  std::optional<std::string> receive() override { return channel_->receive(); }
  void close() override { channel_->close(); }

 private:
  const std::unique_ptr<PeerChannel> channel_;
  std::atomic<int>& sent_;
};

// A monitor for each rank, linked as the set-up of a large group links them.
struct Monitors {
  Monitors() : sent(kRanks) {
    std::vector<std::shared_ptr<Queues>> across(kOnHost);
    for (auto& queues : across) queues = std::make_shared<Queues>(kHosts);
    for (int host = 0; host < kHosts; ++host) {
      const auto memory = shared_zeros(ShmPeerChannel::bytes_for(kOnHost));
      for (int local = 0; local < kOnHost; ++local) {
        const int rank = (host * kOnHost) + local;
        std::vector<PeerLinks> links(2);
        links[0].channel = std::make_unique<CountedChannel>(
            std::make_unique<LocalChannel>(across[local], host), sent[rank]);
        links[1].channel = std::make_unique<CountedChannel>(
            std::make_unique<ShmPeerChannel>(memory, local, kOnHost), sent[rank]);
        for (int i = 0; i < kHosts; ++i) links[0].ranks.push_back((i * kOnHost) + local);
        for (int i = 0; i < kOnHost; ++i) links[1].ranks.push_back((host * kOnHost) + i);
        by_rank.push_back(PeerMonitor::start(rank, std::vector<ProcessInfo>(kRanks, {"node", 1}),
                                             std::move(links), std::make_shared<Saving>()));
      }
    }
  }

  std::vector<std::atomic<int>> sent;
  std::vector<std::shared_ptr<PeerMonitor>> by_rank;
};

TEST(BruckControl, GathersInRankOrderWhateverTheSize) {
  for (const int size : {1, 2, 3, 4, 5, 7, 8, 13}) {
    Wires wires(size);
    on_ranks(size, [&](int rank) {
      Deadline deadline;
      const auto control = bruck_on(wires, rank);
      for (size_t round = 0; round < 20; ++round) {
        const auto all = gather_bytes(*control, std::string(round * rank, 'a' + rank), deadline);
        for (int r = 0; r < size; ++r) EXPECT_EQ(all.at(r), std::string(round * r, 'a' + r));
      }
    });
  }
}

TEST(BruckControl, ReportsAnAbsentRankAndAFailedConnectionToItsWaiter) {
  Wires wires(4);
  const auto control = bruck_on(wires, 0);
  control->post("x");
  Deadline deadline(0.01);
  EXPECT_THAT([&] { control->collect(deadline); },
              testing::ThrowsMessage<PeerLostError>("too late"));
  LocalPointToPoint(wires, 0).close();
  Deadline patient;
  EXPECT_THAT([&] { control->collect(patient); },
              testing::ThrowsMessage<PeerLostError>("the wire was cut."));
}

TEST(ShmPeerChannel, AReceiverThatFallsBehindGetsWholeMessagesInOrderAndTheNewest) {
  constexpr int kCount = 3000;
  const auto text = [](int number) { return cat(number, std::string(number * 37 % 5000, '.')); };
  const auto memory = shared_zeros(ShmPeerChannel::bytes_for(3));
  on_ranks(3, [&](int rank) {
    ShmPeerChannel channel(memory, rank, 3);
    for (int number = 0; rank == 0 && number < kCount; ++number) {
      channel.send(1 + (number % 2), text(number));
    }
    for (int last = -1; rank != 0 && last < kCount - 2;) {
      const std::string message = channel.receive().value_or("-1");
      const int number = std::stoi(message);
      ASSERT_EQ(message, text(number));
      ASSERT_EQ(1 + (number % 2), rank);
      ASSERT_GT(number, std::exchange(last, number));
    }
  });
}

TEST(ControlPlane, ARoundOfHeadersTakesAHopForEachDoublingOfTheHosts) {
  constexpr int kRounds = 3;
  std::vector<int> host_of(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) host_of[rank] = rank / kOnHost;
  std::vector<std::shared_ptr<std::byte>> memories(kHosts);
  for (auto& memory : memories) memory = shared_zeros(HierarchicalControl::bytes_for({0, host_of}));
  Wires wires(kHosts);
  on_ranks(kRanks, [&](int rank) {
    HierarchicalControl control(memories[host_of[rank]], {rank, host_of},
                                rank % kOnHost == 0 ? bruck_on(wires, host_of[rank]) : nullptr);
    Deadline deadline;
    for (int round = 0; round < kRounds; ++round) {
      control.post(encode(Header{.detail = static_cast<uint64_t>(round + rank)}));
      const Headers headers = records_in<Header>(control.collect(deadline));
      for (int r = 0; r < kRanks; ++r) ASSERT_EQ(headers.at(r).detail, round + r);
    }
  });
  const int hops = std::bit_width(kHosts - 1U);
  for (const Wires::Inbox& inbox : wires.inboxes) EXPECT_EQ(inbox.received, kRounds * hops);
  std::cout << kRanks << " ranks: " << wires.inboxes[0].received / kRounds << " hops a round\n";
}

TEST(ControlPlane, AWaitingRankAsksOnlyItsHostAndOneRankOfEachOther) {
  const Monitors monitors;
  const Seconds asked = now();
  monitors.by_rank[3]->ask(0);
  const auto answers = [&] {
    const GroupStatus status = monitors.by_rank[3]->group_status(0, asked, asked);
    return std::ranges::count(status.peers, false, &PeerStatus::is_silent);
  };
  while (answers() < kHosts + kOnHost - 2 && now() - asked < 30) std::this_thread::yield();
  EXPECT_EQ(answers(), kHosts + kOnHost - 2);
  EXPECT_EQ(monitors.sent[3], kHosts + kOnHost - 2);
  std::cout << kRanks << " ranks: " << monitors.sent[3] << " questions from a waiting rank\n";
}

TEST(ControlPlane, AllRanksLearnOfOneThatLeftThoughFewAreLinkedToIt) {
  constexpr int kAbsent = kRanks - 3;
  const Monitors monitors;
  std::latch ready(kRanks);
  std::latch done(kRanks);
  on_ranks(kRanks, [&](int rank) {
    Watchdog watchdog(monitors.by_rank[rank], {30, 60}, Log());
    const auto wait = [&] {
      watchdog.progress().activity = Activity::kExchange;
      watchdog.progress().rounds = 1;
      for (const Seconds since = now();; watchdog.still_waiting(since)) {
        std::this_thread::sleep_for(std::chrono::duration<double>(kTick));
      }
    };
    ready.arrive_and_wait();
    if (rank == kAbsent) {
      watchdog.leave("dropped the wrapper");
    } else {
      EXPECT_THAT(wait, testing::ThrowsMessage<DesyncError>(
                            testing::StartsWith(cat("rank ", kAbsent, " stopped while"))));
    }
    done.arrive_and_wait();
  });
}

}  // namespace
}  // namespace instep
