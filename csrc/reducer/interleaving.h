// Keeps buckets in the same order, on every rank, with the user's own collectives.
//
// Buckets that go through a group which the user's code shares (NCCL, or any hook's) pair up by
// order alone. While nothing else is issued during backward, they may start whenever they are full.
// Otherwise they are held until backward ends: in a step whose forward issued a collective, as
// SyncBatchNorm's does; in the first step, when nothing is known; and for good once any rank has
// seen one during a backward. Against a first such surprise, buckets start at points that depend on
// the graph alone, and the ranks then check that their orders were the same.
#pragma once

#include <functional>
#include <vector>

#include "reducer/header.h"

namespace instep {

// Not thread safe.
class Interleaving {
 public:
  // `count` gives the number of collectives that this process has issued, on any group.
  void set_counter(std::function<uint64_t()> count) { count_ = std::move(count); }

  void begin_call() { call_began_ = foreign(); }
  void end_call() { has_seen_in_call_ |= foreign() != call_began_; }

  // Returns whether this rank wants the step's buckets held.
  bool begin_step();
  // Runs `issue`, whose collectives are instep's own, and which returns how many buckets it
  // started.
  void issue(const std::function<size_t()>& issue);
  bool has_seen_in_step() const { return foreign() != step_began_; }
  // For each bucket that started before a foreign collective, how many had come before it.
  const std::vector<uint64_t>& close();
  void end_step(const Headers& endings);

 private:
  uint64_t foreign() const { return (count_ ? count_() : 0) - own_; }

  std::function<uint64_t()> count_;
  uint64_t own_ = 0;
  uint64_t call_began_ = 0;
  uint64_t step_began_ = 0;
  std::vector<uint64_t> places_;
  bool has_seen_in_call_ = false;
  enum class Experience : uint8_t { kNone, kAlone, kInterleaved } experience_ = Experience::kNone;
};

}  // namespace instep
