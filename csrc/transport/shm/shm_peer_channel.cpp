#include "transport/shm/shm_peer_channel.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace instep {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);

// The first word of a message in an outbox.
struct MessageHead {
  int32_t receiver;
  uint32_t bytes;

  uint64_t body_words() const { return (bytes + kWordBytes - 1) / kWordBytes; }
};

// Room for a usual message to every peer, and for several of the longest.
size_t outbox_words(int size) {
  return std::max(size, 16) * PeerChannel::kCapacity / 2 / kWordBytes;
}

}  // namespace

// Positions count words, and never wrap. Every access is sequentially consistent. The sender moves
// `oldest` before it overwrites, so what a receiver has read is whole if `oldest` has not passed
// it.
struct ShmPeerChannel::Outbox {
  FutexEvent arrival;  // of a message for this outbox's rank, in any other
  std::atomic<uint64_t> oldest;
  std::atomic<uint64_t> end;
};

size_t ShmPeerChannel::bytes_for(int size) {
  return size * (sizeof(Outbox) + (outbox_words(size) * kWordBytes));
}

ShmPeerChannel::Outbox& ShmPeerChannel::outbox_of(int rank) const {
  return reinterpret_cast<Outbox*>(memory_.get())[rank];
}

std::atomic<uint64_t>& ShmPeerChannel::word(int sender, uint64_t position) const {
  auto* words = reinterpret_cast<std::atomic<uint64_t>*>(&outbox_of(size_));
  return words[(sender * outbox_words(size_)) + (position % outbox_words(size_))];
}

bool ShmPeerChannel::send(int rank, const std::string& message) {
  const MessageHead head{rank, static_cast<uint32_t>(message.size())};
  std::vector<uint64_t> words(1 + head.body_words(), std::bit_cast<uint64_t>(head));
  std::memcpy(words.data() + 1, message.data(), message.size());

  const std::scoped_lock lock(sending_);
  Outbox& outbox = outbox_of(rank_);
  uint64_t end = outbox.end;
  while (end + words.size() > outbox.oldest + outbox_words(size_)) {
    outbox.oldest += 1 + std::bit_cast<MessageHead>(word(rank_, outbox.oldest).load()).body_words();
  }
  for (const uint64_t value : words) word(rank_, end++) = value;
  outbox.end = end;
  outbox_of(rank).arrival.notify();
  return true;
}

std::optional<std::string> ShmPeerChannel::take_from(int sender) {
  const Outbox& outbox = outbox_of(sender);
  uint64_t& position = read_[sender];
  while ((position = std::max(position, outbox.oldest.load())) < outbox.end) {
    const auto head = std::bit_cast<MessageHead>(word(sender, position).load());
    if (outbox.oldest > position) continue;
    std::vector<uint64_t> words(head.receiver == rank_ ? head.body_words() : 0);
    for (size_t i = 0; i < words.size(); ++i) words[i] = word(sender, position + 1 + i);
    if (outbox.oldest > position) continue;
    position += 1 + head.body_words();
    if (head.receiver == rank_) {
      return std::string(reinterpret_cast<const char*>(words.data()), head.bytes);
    }
  }
  return std::nullopt;
}

std::optional<std::string> ShmPeerChannel::receive() {
  std::optional<std::string> message;
  outbox_of(rank_).arrival.sleep_until([&] {
    for (int sender = 0; sender < size_ && !message; ++sender) message = take_from(sender);
    return message || closed_;
  });
  return closed_ ? std::nullopt : message;
}

void ShmPeerChannel::close() {
  closed_ = true;
  outbox_of(rank_).arrival.notify();
}

}  // namespace instep
