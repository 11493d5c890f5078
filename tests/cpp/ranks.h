// Ranks as threads of the test's process.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "transport/shm/segment.h"
#include "transport/waiter.h"

namespace instep {

inline void on_ranks(int size, const std::function<void(int rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
}

inline std::shared_ptr<std::byte> shared_zeros(size_t bytes) {
  const auto segment = Segment::create(bytes);
  return {segment, segment->data()};
}

struct Deadline final : Waiter {
  explicit Deadline(Seconds seconds = 60) : limit(seconds) {}

  void still_waiting(Seconds since) override {
    if (now() - since > limit) throw PeerLostError("too late");
  }
  void failed(const std::string& what) override { throw PeerLostError(what); }

  const Seconds limit;
};

}  // namespace instep
