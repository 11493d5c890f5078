#include <gtest/gtest.h>

#include "base/text.h"
#include "comm/header.h"
#include "ranks.h"
#include "transport/hierarchical/hierarchical_control.h"

namespace instep {
namespace {

void on_channels(int size, const std::function<void(ControlChannel&, Waiter&)>& body) {
  const auto memory = shared_zeros(ShmControl::bytes_for(size));
  on_ranks(size, [&](int rank) {
    ShmControl control(memory, rank, size);
    Deadline deadline;
    body(control, deadline);
  });
}

TEST(ControlChannel, RoundsNeverMix) {
  for (const int size : {1, 2, 3, 4, 7}) {
    on_channels(size, [size](ControlChannel& control, Waiter& waiter) {
      for (int round = 0; round < 500; ++round) {
        control.post(encode((round * size) + control.rank()));
        const auto all = records_in<int>(control.collect(waiter));
        for (int rank = 0; rank < size; ++rank) EXPECT_EQ(all.at(rank), (round * size) + rank);
      }
    });
  }
}

TEST(ControlChannel, GathersMessagesOfAnyLength) {
  const auto message = [](size_t rank) {
    std::string text;
    while (text.size() < rank * 9000) text += cat(text.size(), " ");
    return text;
  };
  on_channels(4, [&](ControlChannel& control, Waiter& waiter) {
    const auto all = gather_bytes(control, message(control.rank()), waiter);
    for (size_t rank = 0; rank < 4; ++rank) EXPECT_EQ(all.at(rank), message(rank));
  });
}

TEST(ControlChannel, AnAbsentRankEndsTheWaitAtItsDeadline) {
  ShmControl control(shared_zeros(ShmControl::bytes_for(2)), 0, 2);
  control.post("x");
  EXPECT_FALSE(control.poll());
  Deadline deadline(0.01);
  EXPECT_THROW(control.collect(deadline), PeerLostError);
}

TEST(ControlChannel, IsRelayedBetweenUnequalInterleavedHosts) {
  const std::vector<int> host_of{0, 1, 0, 2, 0, 1};
  const auto between = shared_zeros(ShmControl::bytes_for(3));
  std::vector<std::shared_ptr<std::byte>> memories;
  for (const int first : {0, 1, 3}) {
    memories.push_back(shared_zeros(HierarchicalControl::bytes_for({first, host_of})));
  }
  on_ranks(6, [&](int rank) {
    const Hosts hosts(rank, host_of);
    HierarchicalControl control(memories[host_of[rank]], hosts,
                                hosts.local_rank() == 0
                                    ? std::make_unique<ShmControl>(between, host_of[rank], 3)
                                    : nullptr);
    Deadline deadline;
    for (int round = 0; round < 200; ++round) {
      const auto all = gather_bytes(control, std::string(round + rank, 'a' + rank), deadline);
      for (int r = 0; r < 6; ++r) EXPECT_EQ(all.at(r), std::string(round + r, 'a' + r));
    }
  });
}

TEST(ControlChannel, HoldsAHeaderFromEachOfVeryManyRanks) {
  std::vector<int> host_of(20'000);
  for (size_t rank = 0; rank < host_of.size(); ++rank) host_of[rank] = static_cast<int>(rank / 8);
  const Hosts hosts(1, host_of);
  const HierarchicalControl control(shared_zeros(HierarchicalControl::bytes_for(hosts)), hosts, {});
  EXPECT_GE(control.capacity(), sizeof(Header));
}

TEST(Serialize, EveryTruncationIsAnError) {
  using Texts = std::vector<std::string>;
  const Texts texts{"", "one", "three"};
  const std::string bytes = encode(texts);
  EXPECT_EQ(decode<Texts>(bytes), texts);
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_THROW(decode<Texts>(bytes.substr(0, length)), Error);
  }
}

}  // namespace
}  // namespace instep
