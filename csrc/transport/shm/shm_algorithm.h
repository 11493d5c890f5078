// Carries out exchanges between the ranks of one host, through shared memory.
//
// An exchange is cut into chunks, each with one slice of every lane. Every rank has a few
// chunk-sized slots in shared memory, which it fills in turn. A chunk takes three moves:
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
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <utility>

#include "transport/shm/collective_op.h"

namespace instep {

struct RingShape {
  size_t chunk_bytes;  // a multiple of kCutUnit
  size_t slots;

  static RingShape for_ranks(int size);
};

class Ring final : public Engine {
 public:
  static size_t bytes_for(int size, RingShape shape);

  // `memory` is `bytes_for(size, shape)` zeroed bytes, the same for all ranks. Two rings can be
  // waited for together if one is given the other's bell.
  Ring(std::shared_ptr<std::byte> memory, int rank, int size, RingShape shape,
       Bell* bell = nullptr);

  void push(Exchange exchange) override;
  bool advance() override;
  bool can_advance() const override { return can_collect() || can_reduce() || can_stage(); }
  bool is_idle() const override { return queue_.empty(); }
  void forget() override;
  std::optional<std::string> failure() const override { return std::nullopt; }
  Bell& bell() const override { return *bell_; }
  Seconds vigilance() const override { return Bell::kVigilance; }
  std::optional<int64_t> take_suspect() override { return std::exchange(suspect_, std::nullopt); }

  // What has been pushed so far is done when `has_passed` says so of this mark.
  uint64_t mark() const { return pushed_; }
  bool has_passed(uint64_t mark) const { return collected_ >= mark; }

 private:
  // How many chunks have been through each move. Only the owner writes it.
  struct alignas(kCacheLine) Progress {
    std::atomic<uint64_t> staged;
    std::atomic<uint64_t> reduced;
    std::atomic<uint64_t> collected;
  };
  static_assert(sizeof(Progress) == kCacheLine);

  struct Slice {
    size_t start;  // in the runs
    size_t bytes;
    size_t place;  // in a slot
  };
  struct Queued : Exchange {
    std::vector<Slice> firsts;  // each lane's slice of the first chunk, before cutting to length
    uint64_t first_chunk;
    uint64_t end_chunk;

    Slice slice(int owner, uint64_t chunk) const;
  };

  int next_after(int rank) const { return (rank + 1) % size_; }
  Progress& progress(int rank) const;
  std::byte* slot(int rank, uint64_t chunk) const;
  bool all_reached(std::atomic<uint64_t> Progress::* move, uint64_t count) const;
  void publish(std::atomic<uint64_t> Progress::* move, uint64_t count);
  const Queued& exchange_of(uint64_t chunk) const;

  bool can_stage() const;
  bool can_reduce() const;
  bool can_collect() const;
  void stage();
  void stage_terms(const Queued& exchange, const Reduction& reduction);
  void reduce();
  void combine(const Reduction& reduction, const std::byte* mine, size_t place, const Span& target,
               bool is_wanted_by_others);
  void collect();

  const std::shared_ptr<std::byte> memory_;
  Bell* const bell_;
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
