// Averages, or broadcasts, scattered memory in place between the ranks of one host.
//
// An exchange is cut into chunks, and each chunk into one slice per rank. Every rank has a few
// chunk-sized slots in shared memory, which it fills in turn. A chunk takes three moves:
//
//   stage    copy the other ranks' slices of my data into my slot;
//   reduce   once all have staged, combine my slice from my data and the others' slots, in rank
//            order, into my data and my slot;
//   collect  once all have reduced, copy the other slices from their owners' slots into my data.
//
// A slot is free again once all have collected. Each number is computed once, by one rank, so all
// get the same bits. The slots stay in cache, so the data is read from memory once and written
// once.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/kernels.h"
#include "transport/bell.h"
#include "transport/shares.h"

namespace instep {

struct Span {
  std::byte* data;
  size_t bytes;
  int64_t tag;  // names the span if it turns out not to be finite
};

// All ranks push the same exchanges in the same order; only the addresses differ.
struct Exchange {
  std::vector<Span> spans;
  std::optional<int> root;  // a broadcast from this rank, or else a mean
  Number number = Number::kFloat32;
  Shares shares;
};

struct RingShape {
  size_t chunk_bytes;  // a multiple of 64
  size_t slots;

  static RingShape for_ranks(int size);
};

// Not thread safe, except for `bell`.
class Ring {
 public:
  static size_t bytes_for(int size, RingShape shape);

  // `memory` is `bytes_for(size, shape)` zeroed bytes, the same for all ranks.
  Ring(std::shared_ptr<std::byte> memory, int rank, int size, RingShape shape);

  // Queues an exchange. Its memory is the ring's until `is_idle` or `forget`.
  void push(Exchange exchange);
  // Makes one move if any is possible now. Never waits.
  bool advance();
  bool can_advance() const { return can_collect() || can_reduce() || can_stage(); }
  bool is_idle() const { return queue_.empty(); }
  // Lets go of all queued memory. The ring is then out of step with its peers for good.
  void forget();

  // Rings whenever a move may have become possible.
  Bell& bell() const;
  // The tag of the first span that held a NaN or infinity on this rank since the last call.
  std::optional<int64_t> take_suspect() { return std::exchange(suspect_, std::nullopt); }

 private:
  // How many chunks have been through each move. Only the owner writes it.
  struct alignas(kCacheLine) Progress {
    std::atomic<uint64_t> staged;
    std::atomic<uint64_t> reduced;
    std::atomic<uint64_t> collected;
  };
  static_assert(sizeof(Progress) == kCacheLine);

  struct Queued : Exchange {
    std::vector<size_t> ends;  // where each span ends, counted from the exchange's start
    uint64_t first_chunk;
    uint64_t end_chunk;
  };
  class Chunk;

  Progress& progress(int rank) const;
  std::byte* slot(int rank, uint64_t chunk) const;
  bool all_reached(std::atomic<uint64_t> Progress::* move, uint64_t count) const;
  void publish(std::atomic<uint64_t> Progress::* move, uint64_t count);
  Chunk chunk_at(uint64_t number) const;

  bool can_stage() const;
  bool can_reduce() const;
  bool can_collect() const;
  void stage();
  void reduce();
  void collect();

  const std::shared_ptr<std::byte> memory_;
  const int rank_;
  const int size_;
  const RingShape shape_;
  const Kernels& kernels_;

  std::deque<Queued> queue_;
  uint64_t pushed_ = 0;  // chunks
  uint64_t staged_ = 0;
  uint64_t reduced_ = 0;
  uint64_t collected_ = 0;
  std::optional<int64_t> suspect_;
  std::vector<Term> terms_;
};

}  // namespace instep
