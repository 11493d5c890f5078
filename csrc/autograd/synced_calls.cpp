#include "autograd/synced_calls.h"

namespace instep {
namespace {

constexpr size_t kMostRanges = 256;

}  // namespace

void SyncedCalls::add(NodeRange nodes) {
  if (nodes.first == nodes.end) return;
  if (ranges_.size() == kMostRanges) {
    ranges_.erase(ranges_.begin(), ranges_.begin() + (kMostRanges / 2));
  }
  ranges_.push_back(nodes);
}

void SyncedCalls::mark(const Tensors& outputs, const std::weak_ptr<BackwardListener>& listener) {
  leaf_marks_.clear();
  for (const at::Tensor& output : outputs) {
    if (auto token = mark_output(output, listener)) leaf_marks_.push_back(std::move(token));
  }
}

void SyncedCalls::note_local_call() {
  if (is_armed()) arming_ = Arming::kTentative;
  leaf_marks_.clear();
}

void SyncedCalls::disarm() {
  arming_ = Arming::kNone;
  leaf_marks_.clear();
}

void SyncedCalls::reached_output() {
  known_task_ = task::id();
  known_task_syncs_ = true;
}

bool SyncedCalls::is_in_synced_graph() {
  if (const int id = task::id(); id != known_task_) {
    known_task_ = id;
    known_task_syncs_ = task::passes_through(ranges_);
  }
  return known_task_syncs_;
}

}  // namespace instep
