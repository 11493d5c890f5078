#include "transport/shm/shm_control.h"

namespace instep {

size_t ShmControl::bytes_for(int size) {
  return sizeof(FutexEvent) + (2 * sizeof(Slot) * size);
}

FutexEvent& ShmControl::event() const {
  return *reinterpret_cast<FutexEvent*>(memory_.get());
}

ShmControl::Slot& ShmControl::slot(int rank) const {
  return reinterpret_cast<Slot*>(memory_.get() + sizeof(FutexEvent))[(2UL * rank) + (round_ % 2)];
}

void ShmControl::post(std::string_view message) {
  ++round_;
  length_ = message.copy(slot(rank_).message, capacity());
  slot(rank_).round.store(round_);  // releases the message
  event().notify();
}

bool ShmControl::poll() {
  for (int rank = 0; rank < size_; ++rank) {
    if (slot(rank).round.load() != round_) return false;  // acquires that rank's message
  }
  return true;
}

std::string ShmControl::collect(Waiter& waiter) {
  event().wait([this] { return poll(); }, waiter);
  std::string all;
  all.reserve(length_ * size_);
  for (int rank = 0; rank < size_; ++rank) all.append(slot(rank).message, length_);
  return all;
}

}  // namespace instep
