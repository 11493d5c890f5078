#include "transport/control_channel.h"

#include <algorithm>

namespace instep {

std::vector<std::string> gather_bytes(ControlChannel& control, const std::string& mine,
                                      Waiter& waiter) {
  control.post(encode(mine.size()));
  const auto lengths = records_in<size_t>(control.collect(waiter));
  const size_t longest = std::ranges::max(lengths);

  std::string padded = mine;
  padded.resize(longest);
  std::vector<std::string> all(lengths.size());
  for (size_t done = 0; done < longest;) {
    const size_t piece = std::min(longest - done, control.capacity());
    control.post(std::string_view(padded).substr(done, piece));
    const std::string pieces = control.collect(waiter);
    for (size_t rank = 0; rank < all.size(); ++rank) all[rank].append(pieces, rank * piece, piece);
    done += piece;
  }
  for (size_t rank = 0; rank < all.size(); ++rank) all[rank].resize(lengths[rank]);
  return all;
}

}  // namespace instep
