// Keeps buckets in the same order, on every rank, with the user's own collectives.
//
// Collectives on one backend pair up by order alone, and those of two NCCL communicators can
// deadlock unless all ranks issue them in one order. Buckets on a backend that the user's code
// shares (an accelerator's, or any hook's) start as soon as they are full while backward issues
// nothing else for such devices. Otherwise they are held until backward ends: in a step whose
// forward issued a collective, as SyncBatchNorm's does; in the first step, when nothing is known;
// and for good once any rank has seen one during a backward.
//
// If a user's collective first appears in a later backward, buckets may already be in flight. So
// they are launched at points that depend on the graph alone, and ranks compare the launch order
// afterwards.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "comm/header.h"

namespace instep {

// Running totals of the collectives that could get in a bucket's way.
struct CollectiveCounts {
  uint64_t of_thread = 0;    // by the calling thread, on any group
  uint64_t in_backward = 0;  // from inside a backward, on any group
  uint64_t on_group = 0;     // by any thread, on the wrapper's group
};

// Not thread safe.
class CollectiveOrderGuard {
 public:
  // `learnt` is the SharedState's hold. `count` gives nothing while no bucket uses a shared
  // backend.
  CollectiveOrderGuard(Hold& learnt, std::function<std::optional<CollectiveCounts>()> count)
      : learnt_hold_(learnt), count_(std::move(count)) {}

  void begin_call() { call_began_ = counts().of_thread; }
  void end_call() { has_seen_in_call_ |= counts().of_thread != call_began_; }

  // Returns why this rank wants the step's buckets held, if it does.
  Hold begin_step();
  // Runs `issue`, whose collectives are this wrapper's own, and which returns how many buckets it
  // started.
  void issue(const std::function<size_t()>& issue);
  // Returns whether anything else was issued during the step.
  bool end_backward();
  // After `end_backward`: for each bucket that was followed by one of the user's collectives on the
  // wrapper's group, how many of those came before the bucket.
  std::vector<uint64_t> positions() const;
  void end_step(const Headers& end_headers);

 private:
  CollectiveCounts counts() const { return count_().value_or(CollectiveCounts()); }

  Hold& learnt_hold_;
  const std::function<std::optional<CollectiveCounts>()> count_;
  uint64_t call_began_ = 0;
  bool has_seen_in_call_ = false;
  // The counts when the step began, plus the wrapper's own since. Nothing if they were not counted.
  std::optional<CollectiveCounts> expected_;
  std::vector<uint64_t> positions_;
  uint64_t last_position_ = 0;
};

}  // namespace instep
