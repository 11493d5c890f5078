#pragma once

#include "reducer/autograd.h"

namespace instep {

// Decides which backwards synchronise: those that run through a graph made by a call on the wrapper
// with syncing on.
//
// Marks on a call's outputs catch nearly all of them, even on a rank that used no parameter. A
// tensor that left the call some other way (kept on the module, or inside a foreign object) is
// caught by the sequence numbers of the nodes that recent calls made. Not thread safe.
class SyncedCalls {
 public:
  void add(NodeRange nodes);
  void mark(const Tensors& outputs, const std::weak_ptr<BackwardListener>& listener);
  // The next backward to reach a parameter synchronises, whatever graph it runs through.
  void expect_backward() { expected_ = true; }
  // A step has begun, or a call was made with syncing off.
  void forget_expectations();

  // The current task has reached a marked output.
  void reached_output();
  bool current_task_syncs();

 private:
  std::vector<NodeRange> ranges_;
  std::vector<std::shared_ptr<void>> leaf_marks_;
  bool expected_ = false;
  int judged_task_ = task::kNone;
  bool judged_task_syncs_ = false;
};

}  // namespace instep
