#include "transport/shm/shm_control.h"

namespace instep {

size_t ShmMailbox::bytes_for(int size) {
  return sizeof(Bell) + (2 * sizeof(Box) * size);
}

Bell& ShmMailbox::bell() const {
  return *reinterpret_cast<Bell*>(memory_.get());
}

ShmMailbox::Box& ShmMailbox::box(int rank) const {
  return reinterpret_cast<Box*>(memory_.get() + sizeof(Bell))[(2UL * rank) + (round_ % 2)];
}

void ShmMailbox::post(std::string_view message) {
  ++round_;
  length_ = message.copy(box(rank_).message, capacity());
  box(rank_).round.store(round_);  // releases the message
  bell().ring();
}

bool ShmMailbox::poll() {
  for (int rank = 0; rank < size_; ++rank) {
    if (box(rank).round.load() != round_) return false;  // acquires that rank's message
  }
  return true;
}

std::string ShmMailbox::collect(Waiter& waiter) {
  bell().wait([this] { return poll(); }, waiter);
  std::string all;
  all.reserve(length_ * size_);
  for (int rank = 0; rank < size_; ++rank) all.append(box(rank).message, length_);
  return all;
}

}  // namespace instep
