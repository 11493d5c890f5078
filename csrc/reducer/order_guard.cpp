#include "reducer/order_guard.h"

#include <algorithm>
#include <utility>

#include "base/digest.h"

namespace instep {
namespace {

constexpr size_t kMostGraphs = 512;

}  // namespace

bool are_alike(std::vector<LaunchOrder> orders) {
  const uint64_t total = std::ranges::max(orders, {}, &LaunchOrder::total).total;
  for (LaunchOrder& order : orders) std::erase(order.positions, total);
  return std::ranges::count(orders, orders.front().positions, &LaunchOrder::positions) ==
         std::ssize(orders);
}

void CollectiveOrderGuard::begin_step(Header& begin, bool may_predict) {
  expected_ = count_();
  launch_order_ = {};
  sequence_.reset();
  prediction_ = 0;
  const std::optional<uint64_t> agreed_graph = std::exchange(agreed_graph_, std::nullopt);
  const bool has_seen = std::exchange(has_seen_in_call_, false);
  begin.hold = learnt_hold_ == Hold::kNone && has_seen ? Hold::kInForward : learnt_hold_;
  if (!expected_ || !may_predict || begin.hold == Hold::kNone) return;

  const std::optional<task::GraphDigest> digest = task::digest_graph();
  if (!digest) return;
  sequence_ = {task::id(), digest->graph, mix(digest->graph, digest->hooks), digest->turns};
  const bool has_new_hooks = !sequences_.contains(sequence_->with_hooks);
  const auto known = sequences_.find(has_new_hooks ? digest->graph : sequence_->with_hooks);
  if (known == sequences_.end() || begin.hold == Hold::kFirstStep) return;
  prediction_ = known->second;
  // A new hook may issue a collective, which does no harm if all ranks have it at the same place.
  begin.detail = has_new_hooks ? mix(prediction_, digest->hooks) : prediction_;
  // A rank that predicts waits for its peers' headers at its first full bucket. With several
  // wrappers, ranks could then wait in different ones, unless these take turns alike on all.
  if (digest->is_joint && agreed_graph != digest->graph) return;
  begin.hold = Hold::kNone;
  begin.flags |= Header::kPredicted;
}

Hold CollectiveOrderGuard::agree(const Headers& begin_headers) {
  const bool is_one_sequence = all_equal(begin_headers, &Header::detail);
  if (sequence_ && prediction_ != 0 && is_one_sequence) agreed_graph_ = sequence_->graph;
  // A rank that does not count starts no bucket during backward.
  const auto goes_by_prediction = [](const Header& header) {
    return header.has(Header::kPredicted) && header.weight != 0;
  };
  if (ranks_with(begin_headers, Header::kPredicted).empty() ||
      (is_one_sequence && std::ranges::all_of(begin_headers, goes_by_prediction))) {
    return Hold::kNone;
  }
  return learnt_hold_ == Hold::kNone ? Hold::kInForward : learnt_hold_;
}

CollectiveCounts CollectiveOrderGuard::others() const {
  const CollectiveCounts all = counts();
  const CollectiveCounts before = expected_.value_or(all);
  return {.in_backward = all.in_backward - before.in_backward,
          .on_group = all.on_group - before.on_group};
}

void CollectiveOrderGuard::note(uint64_t word) {
  if (!sequence_) return;
  const CollectiveCounts so_far = others();
  sequence_->digest = mix(mix(mix(sequence_->digest, word), so_far.in_backward), so_far.on_group);
}

void CollectiveOrderGuard::arrived(size_t param) {
  // A nested backward's graph is made on the way, so the outer one does not predict it.
  if (sequence_ && sequence_->task != task::id()) {
    sequences_.erase(sequence_->graph);
    sequences_.erase(sequence_->with_hooks);
    sequence_.reset();
  }
  note(param + 1);
}

void CollectiveOrderGuard::issue(const std::function<size_t()>& issue) {
  if (!expected_) return (void)issue();
  const CollectiveCounts before = counts();
  const size_t buckets = issue();
  std::vector<uint64_t>& positions = launch_order_.positions;
  positions.insert(positions.end(), buckets, before.on_group - expected_->on_group);
  const CollectiveCounts after = counts();
  expected_->in_backward += after.in_backward - before.in_backward;
  expected_->on_group += after.on_group - before.on_group;
}

uint16_t CollectiveOrderGuard::end_backward() {
  note(0);
  const CollectiveCounts all = others();
  launch_order_.total = all.on_group;
  uint16_t flags = 0;
  if (all.on_group != 0 || all.in_backward != 0) flags |= Header::kInterleaved;
  if (sequence_ && sequence_->digest == prediction_) flags |= Header::kPredicted;
  return flags;
}

void CollectiveOrderGuard::end_step(const Headers& end_headers) {
  if (sequence_ && ranks_with(end_headers, Header::kFailed).empty()) {
    if (sequences_.size() >= kMostGraphs) sequences_.clear();
    sequences_[sequence_->graph] = sequences_[sequence_->with_hooks] = sequence_->digest;
  }
  if (!ranks_with(end_headers, Header::kInterleaved).empty()) {
    learnt_hold_ = Hold::kInBackward;
  } else if (learnt_hold_ == Hold::kFirstStep && expected_) {
    learnt_hold_ = Hold::kNone;
  }
}

}  // namespace instep
