// Keeps buckets in the same order, on every rank, with the user's own collectives.
//
// Collectives on one backend pair up by order alone, and those of two NCCL communicators can
// deadlock unless all ranks issue them in one order. Buckets on a backend that the user's code
// shares (an accelerator's, or any hook's) start as soon as they are full while backward issues
// nothing else for such devices.
//
// It may issue something else in a step whose forward issued a collective, as SyncBatchNorm's does,
// and in any step once a rank has seen one during a backward. Each rank then notes its backward's
// *sequence*: the order of its gradients, and the count of other collectives before each. A rank
// that has run the same graph before predicts the same sequence. If all ranks predict one sequence,
// full buckets start at the same points on all. Otherwise they are held until backward ends, as
// they are in the first step, when nothing is known.
//
// If a user's collective first appears in a later backward, or a prediction fails, buckets may
// already be in flight. So they are launched at points that depend on the graph alone, and ranks
// compare the launch order afterwards.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "autograd/engine.h"
#include "comm/header.h"

namespace instep {

// Running totals of the collectives that could get in a bucket's way.
struct CollectiveCounts {
  uint64_t of_thread = 0;    // by the calling thread, on any group
  uint64_t in_backward = 0;  // from inside a backward, on any group
  uint64_t on_group = 0;     // by any thread, on the wrapper's group
};

// Where one rank's buckets started among the other collectives on the wrapper's group.
struct LaunchOrder {
  std::vector<uint64_t> positions;  // by bucket, how many of those came before it
  uint64_t total = 0;               // how many there were

  void fields(auto& io) { io(positions, total); }
};
// Buckets that a rank has yet to start come after all other collectives.
bool are_alike(std::vector<LaunchOrder> orders);

// Not thread safe.
class CollectiveOrderGuard {
 public:
  // `learnt` is the SharedState's hold. `count` gives nothing while no bucket uses a shared
  // backend.
  CollectiveOrderGuard(Hold& learnt, std::function<std::optional<CollectiveCounts>()> count)
      : learnt_hold_(learnt), count_(std::move(count)) {}

  void begin_call() { call_began_ = counts().of_thread; }
  void end_call() { has_seen_in_call_ |= counts().of_thread != call_began_; }

  // Gives the header this rank's hold, and its prediction if it `may_predict` and has one.
  void begin_step(Header& begin, bool may_predict);
  // The hold that follows from all ranks' predictions.
  Hold agree(const Headers& begin_headers);
  // A parameter's hooks have run, with or without a gradient.
  void arrived(size_t param);
  // Runs `issue`, whose collectives are this wrapper's own, and which returns how many buckets it
  // started.
  void issue(const std::function<size_t()>& issue);
  // Returns the flags for the End header.
  uint16_t end_backward();
  const LaunchOrder& launch_order() const { return launch_order_; }
  void end_step(const Headers& end_headers);

 private:
  // The sequence of the step in progress.
  struct Sequence {
    int task;
    uint64_t graph;
    uint64_t with_hooks;
    uint64_t digest;
  };

  CollectiveCounts counts() const { return count_().value_or(CollectiveCounts()); }
  // Since the step began, without the wrapper's own.
  CollectiveCounts others() const;
  void note(uint64_t word);

  Hold& learnt_hold_;
  const std::function<std::optional<CollectiveCounts>()> count_;
  uint64_t call_began_ = 0;
  bool has_seen_in_call_ = false;
  std::unordered_map<uint64_t, uint64_t> sequences_;  // by graph, with and without its hooks
  std::optional<uint64_t> agreed_graph_;  // the last step's, if all ranks expected one sequence

  // The counts when the step began, plus the wrapper's own since. Nothing if they were not counted.
  std::optional<CollectiveCounts> expected_;
  std::optional<Sequence> sequence_;
  uint64_t prediction_ = 0;
  LaunchOrder launch_order_;
};

}  // namespace instep
