#pragma once

#include "autograd/engine.h"

namespace instep {

// Decides which backwards synchronise. As in torch, a forward with syncing on arms the next one,
// whatever its graph. So does any other that runs through a graph made by a call with syncing on.
//
// Marks on a call's outputs catch nearly all of those, even on a rank that used no parameter. A
// tensor that left the call some other way (kept on the module, or inside a foreign object) is
// caught by the sequence numbers of the nodes that recent calls made. Not thread safe.
class SyncedCalls {
 public:
  void add(NodeRange nodes);
  void mark(const Tensors& outputs, const std::weak_ptr<BackwardListener>& listener);
  void arm() { arming_ = Arming::kArmed; }
  // A call was made under no_sync(). torch would stay armed, but the arming forward may have run on
  // one rank only, so the next step is tentative: see has_withdrawals.
  void note_local_call();
  // For programs that use weights, skip_backward(), join() or sharding, where an extra average
  // would change the result. From now on a call under no_sync() disarms.
  void forbid_tentative_steps() { allows_tentative_ = false; }
  // A step has begun or ended.
  void disarm();
  bool is_armed() const { return arming_ == Arming::kArmed || is_armed_tentatively(); }
  bool is_armed_tentatively() const { return allows_tentative_ && arming_ == Arming::kTentative; }

  // The current task has reached a marked output.
  void reached_output();
  bool is_in_synced_graph();

 private:
  std::vector<NodeRange> ranges_;
  std::vector<std::shared_ptr<void>> leaf_marks_;
  enum class Arming : uint8_t { kNone, kArmed, kTentative } arming_ = Arming::kNone;
  bool allows_tentative_ = true;
  int known_task_ = task::kNone;
  bool known_task_syncs_ = false;
};

}  // namespace instep
