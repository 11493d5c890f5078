#pragma once

#include <atomic>
#include <memory>

#include "transport/control_channel.h"
#include "transport/shm/futex_event.h"

namespace instep {

// A ControlChannel in shared memory. Each rank has two slots and uses them in turn: by the time it
// posts round n + 2 it has collected round n + 1, so every peer has finished reading round n.
class ShmControl final : public ControlChannel {
 public:
  static size_t bytes_for(int size);

  // `memory` is `bytes_for(size)` zeroed bytes, the same for all ranks.
  ShmControl(std::shared_ptr<std::byte> memory, int rank, int size)
      : memory_(std::move(memory)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  size_t capacity() const override { return sizeof(Slot::message); }
  void post(std::string_view message) override;
  bool poll() override;
  std::string collect(Waiter& waiter) override;

 private:
  struct alignas(kCacheLine) Slot {
    std::atomic<uint64_t> round;
    char message[8192 - sizeof round];
  };
  static_assert(sizeof(Slot) == 8192);

  FutexEvent& event() const;
  Slot& slot(int rank) const;

  const std::shared_ptr<std::byte> memory_;
  const int rank_;
  const int size_;
  uint64_t round_ = 0;
  size_t length_ = 0;
};

}  // namespace instep
