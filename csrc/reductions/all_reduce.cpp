#include "comm/collectives.h"
#include "reductions/flat_buckets.h"
#include "reductions/reductions.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

class AllReduceInViews final : public AllReduce {
 public:
  void replan(const Plan& plan) override { flat_.replan(plan); }

  uint16_t begin_flags() const override { return Header::kViews; }

  // Copies at once, so that autograd's own tensor is freed before the next is made. An accelerator
  // leaves that to the pass that scales, if the bucket is the next to start.
  void receive(Step& step, size_t param) override {
    const size_t bucket = step.plan().bucket_of[param];
    const bool starts_soon = bucket == step.started() && !step.device_of(bucket).is_cpu();
    if (!starts_soon || step.wants_snapshots()) flat_.load(step, param);
    AllReduce::receive(step, param);
  }

  void launch(Step& step, std::span<const size_t> members) override {
    const bool is_flat = goes_flat(step, members);
    bool has_snapshots = false;
    for (const size_t index : members) has_snapshots |= step.params()[index].snapshot.defined();
    for (const size_t index : members) {
      if (step.params()[index].snapshot.defined()) continue;
      if (is_flat && !has_snapshots && flat_.may_load_later(step, index)) continue;
      flat_.load(step, index);
      flat_.store(step, index);
    }
    if (!is_flat) return AllReduce::launch(step, members);
    step.averager().start_flat(step.params(), members,
                               has_snapshots ? at::Tensor() : flat_.buffer(step.started()));
    if (has_snapshots) return;
    for (const size_t index : members) {
      record_stream("instep::free_copied", step.params()[index].grad());
      flat_.store(step, index);
    }
  }

  void end(Step& step) override {
    AllReduce::end(step);
    flat_.end(step);
  }

 private:
  // Whether the bucket travels as one tensor. All ranks find the same.
  static bool goes_flat(Step& step, std::span<const size_t> members) {
    const Headers& headers = step.begin_headers();
    const auto is_plain = [&](size_t index) {
      return is_plain_block(step.params()[index].tensor());
    };
    return !step.device_of(step.started()).is_cpu() && !step.context().options.wire_dtype &&
           number_of(step.params()[members.front()].grad_dtype()) &&
           std::ranges::all_of(members, is_plain) &&
           members.size() == step.plan().buckets[step.started()].members.size() &&
           ranks_with(headers, Header::kViews).size() == headers.size();
  }

  FlatBuckets flat_{/*as_gradients=*/true};
};

}  // namespace

Hold AllReduce::agree(Step& step, Hold hold) {
  const auto may_block = [&](c10::Device device) {
    return !device.is_cpu() && !step.comm().users_group().is_stream_ordered(device);
  };
  const bool blocks = std::ranges::any_of(step.context().replica.devices(), may_block);
  return blocks && hold < Hold::kTentative ? Hold::kBackend : hold;
}

void AllReduce::receive(Step& step, size_t param) {
  if (step.wants_snapshots()) step.params()[param].take_snapshot();
}

size_t AllReduce::launch_limit(const Step& step) const {
  return step.is_shared(step.started()) ? step.plan().early_buckets : step.plan().buckets.size();
}

void AllReduce::launch(Step& step, std::span<const size_t> members) {
  for (const size_t index : members) add(step, step.params()[index].outgoing(), index);
  step.averager().start();
}

void AllReduce::add(Step& step, at::Tensor& gradient, size_t param) {
  step.averager().add(gradient, step.params()[param], param);
}

size_t AllReduce::buckets_owed(Step& step) const {
  const bool overlaps_on_shared = step.hold() == Hold::kNone && step.comm().shared_kinds().any();
  return overlaps_on_shared ? step.plan().early_buckets : 0;
}

void AllReduce::close(Step& step, bool failed) {
  const size_t owed = step.averager().weights().nobody_counts() ? 0 : buckets_owed(step);
  step.post_end(owed, failed);
  // No peer waits for held buckets, so send those only after the order has been checked. So too
  // after a failure that may have cut off collectives of the user's, which would pair with them.
  const bool is_cut_off = failed && step.begin_header().has(Header::kPredicted);
  const bool is_held = owed > 0 && (step.hold() != Hold::kNone || is_cut_off) && step.is_shared(0);
  if (owed > 0 && !is_held) send_owed_buckets(step, owed, failed);
  step.end_round().collect();
  step.end_round().check_order(step.begin_headers(), step.hold());
  if (is_held) send_owed_buckets(step, owed, failed);
}

void AllReduce::prepare_owed(Step& step, bool /*has_gaps*/, bool failed) {
  for (const size_t index : step.plan().buckets[step.started()].members) {
    if (failed || step.end_round().has_state(index, kDirty | kDense)) continue;
    const at::Tensor& gradient = step.params()[index].grad();
    maybe_unused_[index] = gradient.defined() ? gradient.clone() : gradient;
  }
}

void AllReduce::send_owed_buckets(Step& step, size_t owed, bool failed) {
  while (step.started() < owed) {
    std::vector<size_t> missing = step.plan().buckets[step.started()].members;
    std::erase_if(missing, [&](size_t index) { return step.params()[index].outgoing().defined(); });
    prepare_owed(step, !missing.empty(), failed);
    step.start_next_bucket();
    step.comm().transports().poll();
    if (!failed || missing.empty()) continue;
    // Backward may have run out of memory, so its zeros go as soon as they have been sent.
    step.drain(step.comm().watchdog());
    for (const size_t index : missing) step.params()[index].grad().reset();
  }
  flush(step);
}

void AllReduce::finish(Step& step) {
  std::vector<Param>& params = step.params();
  for (const Param& param : params) param.put_back_snapshot();
  for (const size_t index : step.without_gradient()) maybe_unused_[index] = at::Tensor();
  // A parameter that no rank used keeps the gradient that it had, as if its bucket had not gone.
  for (const auto& [index, before] : maybe_unused_) {
    if (step.end_round().has_state(index, kDirty | kDense)) continue;
    if (before.defined() && before.layout() == at::kStrided) {
      params[index].grad().copy_(before);
    } else {
      params[index].grad() = before;
    }
  }
  if (!ranks_with(step.end_round().headers(), Header::kFailed).empty()) return;
  for (size_t i = 0; i < params.size(); ++i) {
    if (step.end_round().has_state(i, kDirty | kSparse) && !step.end_round().has_state(i, kDense)) {
      params[i].grad() = mean_of_sparse(step.comm(), params[i], step.averager().weights());
    }
  }
}

std::unique_ptr<BucketReduction> make_all_reduce(bool as_views) {
  if (as_views) return std::make_unique<AllReduceInViews>();
  return std::make_unique<AllReduce>();
}

}  // namespace instep
