#include <gtest/gtest.h>

#include "log/text.h"
#include "ranks.h"
#include "transport/shm_mailbox.h"

namespace instep {
namespace {

void on_mailboxes(int size, const std::function<void(Mailbox&, Waiter&)>& body) {
  const auto memory = shared_zeros(ShmMailbox::bytes_for(size));
  on_ranks(size, [&](int rank) {
    ShmMailbox mailbox(memory, rank, size);
    Deadline deadline;
    body(mailbox, deadline);
  });
}

TEST(Mailbox, RoundsNeverMix) {
  for (const int size : {1, 2, 3, 4, 7}) {
    on_mailboxes(size, [size](Mailbox& mailbox, Waiter& waiter) {
      for (int round = 0; round < 500; ++round) {
        mailbox.post(encode((round * size) + mailbox.rank()));
        const auto all = records_in<int>(mailbox.collect(waiter));
        for (int rank = 0; rank < size; ++rank) EXPECT_EQ(all.at(rank), (round * size) + rank);
      }
    });
  }
}

TEST(Mailbox, GathersMessagesOfAnyLength) {
  const auto message = [](size_t rank) {
    std::string text;
    while (text.size() < rank * 9000) text += cat(text.size(), " ");
    return text;
  };
  on_mailboxes(4, [&](Mailbox& mailbox, Waiter& waiter) {
    const auto all = gather_bytes(mailbox, message(mailbox.rank()), waiter);
    for (size_t rank = 0; rank < 4; ++rank) EXPECT_EQ(all.at(rank), message(rank));
  });
}

TEST(Mailbox, AnAbsentRankEndsTheWaitAtItsDeadline) {
  ShmMailbox mailbox(shared_zeros(ShmMailbox::bytes_for(2)), 0, 2);
  mailbox.post("x");
  EXPECT_FALSE(mailbox.poll());
  Deadline deadline(0.01);
  EXPECT_THROW(mailbox.collect(deadline), PeerLostError);
}

TEST(Wire, EveryTruncationIsAnError) {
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
