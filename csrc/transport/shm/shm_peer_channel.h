#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "transport/peer_channel.h"
#include "transport/shm/futex_event.h"

namespace instep {

// A PeerChannel between the ranks of one host, which needs no descriptor for each peer. A rank
// appends to a circular outbox that it alone writes, and the others pick out what is for them. So
// no rank can block another, whenever it is killed or stopped. A receiver that falls a whole outbox
// behind loses the oldest messages. `send` cannot tell that a peer has ended.
class ShmPeerChannel final : public PeerChannel {
 public:
  static size_t bytes_for(int size);

  // `memory` is `bytes_for(size)` zeroed bytes, the same for all ranks.
  ShmPeerChannel(std::shared_ptr<std::byte> memory, int rank, int size)
      : memory_(std::move(memory)), rank_(rank), size_(size), read_(size) {}

  bool send(int rank, const std::string& message) override;
  std::optional<std::string> receive() override;
  void close() override;

 private:
  struct Outbox;

  Outbox& outbox_of(int rank) const;
  std::atomic<uint64_t>& word(int sender, uint64_t position) const;
  std::optional<std::string> take_from(int sender);

  const std::shared_ptr<std::byte> memory_;
  const int rank_;
  const int size_;

  std::mutex sending_;
  std::vector<uint64_t> read_;  // how far the receiving thread has come in each rank's outbox
  std::atomic<bool> closed_ = false;
};

}  // namespace instep
