// Runs collectives between the ranks of one host, as a direct reduce-scatter and all-gather through
// double-buffered slots in shared memory.
//
// A collective is cut into chunks, each with one slice of every rank's part. Every rank has a few
// chunk-sized slots, which it fills in turn. A chunk takes three moves:
//
//   stage    copy my source of the other ranks' slices into my slot;
//   reduce   once all have staged, combine my slice from my source and the others' slots, in rank
//            order, into my target and over the next rank's staged copy;
//   collect  once all have reduced, copy the other slices' results into my target.
//
// The result overwrites what was just read because those cache lines are already here: each line
// then carries data both ways, which is over twice as fast between cores that share no cache.
//
// With no reduction, stage puts my own slice in my slot, and collect need wait only for that. A
// slot is free again once all have collected. Each number is computed once, by one rank, so all get
// the same bits. The slots stay in cache, so the data is read from memory once and written once.
//
// A rank with several threads makes the same move on several chunks at once, each on one thread.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "transport/shm/collective_op.h"

namespace instep {

struct ShmShape {
  size_t chunk_bytes;  // a multiple of kCutUnit
  size_t slots;

  static ShmShape for_ranks(int size, size_t threads = 1);
};

// Calls `body` with each number below `count`, on as many threads as there are.
using ParallelFor = void (*)(size_t count, const std::function<void(size_t)>& body);

class ShmAlgorithm final : public Algorithm {
 public:
  static size_t bytes_for(int size, ShmShape shape);

  // `memory` is `bytes_for(size, shape)` zeroed bytes, the same for all ranks. Two algorithms can
  // be waited for together if they are given the same `event`.
  ShmAlgorithm(std::shared_ptr<std::byte> memory, int rank, int size, ShmShape shape,
               FutexEvent* event = nullptr);

  // Takes up to half of the slots in each move from now on.
  void use_threads(ParallelFor parallel_for) { parallel_for_ = parallel_for; }

  void push(CollectiveOp collective) override;
  bool advance() override;
  bool can_advance() const override { return collectable() + reducible() + stageable() > 0; }
  size_t pending() const override { return queue_.size(); }
  void forget() override;
  std::optional<std::string> failure() const override { return std::nullopt; }
  FutexEvent& event() const override { return *event_; }
  Seconds yield_time() const override { return FutexEvent::kYieldTime; }
  std::optional<int64_t> take_non_finite() override {
    return std::exchange(non_finite_, std::nullopt);
  }

  // What has been pushed so far is done when `has_passed` says so of this mark.
  uint64_t mark() const { return pushed_; }
  bool has_passed(uint64_t mark) const { return collected_ >= mark; }

 private:
  // How many chunks have been through each move. Only the owner writes it.
  struct alignas(kCacheLine) ChunkCounts {
    std::atomic<uint64_t> staged;
    std::atomic<uint64_t> reduced;
    std::atomic<uint64_t> collected;
  };
  static_assert(sizeof(ChunkCounts) == kCacheLine);

  struct Slice {
    size_t start;  // in the source and target
    size_t bytes;
    size_t slot_offset;  // where it lies in a slot
  };
  struct Queued : CollectiveOp {
    std::vector<Slice> firsts;  // each part's slice of the first chunk, before cutting to length
    uint64_t first_chunk;
    uint64_t end_chunk;

    Slice slice(int owner, uint64_t chunk) const;
  };

  int next_after(int rank) const { return (rank + 1) % size_; }
  ChunkCounts& counts_of(int rank) const;
  std::byte* slot(int rank, uint64_t chunk) const;
  // The least of the other ranks' counts and `limit`.
  uint64_t reached(std::atomic<uint64_t> ChunkCounts::* move, uint64_t limit) const;
  void publish(std::atomic<uint64_t> ChunkCounts::* move, uint64_t count);
  const Queued& collective_of(uint64_t chunk) const;

  // How many chunks are ready for each move.
  uint64_t stageable() const;
  uint64_t reducible() const;
  uint64_t collectable() const;
  // Makes the move on the chunks from `first`, and returns on how many.
  uint64_t on_chunks(void (ShmAlgorithm::*move)(uint64_t), uint64_t first, uint64_t ready);
  // Any threads may call these at once, for different chunks.
  void stage(uint64_t chunk);
  void stage_terms(const Queued& collective, uint64_t chunk);
  void reduce(uint64_t chunk);
  void combine(const Queued& collective, uint64_t chunk, const std::byte* mine, size_t slot_offset,
               const Span& target);
  void collect(uint64_t chunk);

  // What the thread that has a slot's chunk may write.
  struct Scratch {
    std::optional<int64_t> non_finite;
    std::vector<Term> terms;
  };
  Scratch& scratch_of(uint64_t chunk) { return scratch_[chunk % shape_.slots]; }

  const std::shared_ptr<std::byte> memory_;
  FutexEvent* const event_;
  const int rank_;
  const int size_;
  const ShmShape shape_;
  const Kernels& kernels_;

  std::deque<Queued> queue_;
  uint64_t pushed_ = 0;  // chunks
  uint64_t staged_ = 0;
  uint64_t reduced_ = 0;
  uint64_t collected_ = 0;
  std::optional<int64_t> non_finite_;
  std::vector<Scratch> scratch_;
  ParallelFor parallel_for_ = nullptr;
};

}  // namespace instep
