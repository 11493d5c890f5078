#include "transport/control_channel.h"

#include <algorithm>

namespace instep {

std::vector<std::string> gather_bytes(Mailbox& mailbox, const std::string& mine, Waiter& waiter) {
  mailbox.post(encode(mine.size()));
  const auto lengths = records_in<size_t>(mailbox.collect(waiter));
  const size_t longest = std::ranges::max(lengths);

  std::string padded = mine;
  padded.resize(longest);
  std::vector<std::string> all(lengths.size());
  for (size_t done = 0; done < longest;) {
    const size_t piece = std::min(longest - done, mailbox.capacity());
    mailbox.post(std::string_view(padded).substr(done, piece));
    const std::string pieces = mailbox.collect(waiter);
    for (size_t rank = 0; rank < all.size(); ++rank) all[rank].append(pieces, rank * piece, piece);
    done += piece;
  }
  for (size_t rank = 0; rank < all.size(); ++rank) all[rank].resize(lengths[rank]);
  return all;
}

}  // namespace instep
