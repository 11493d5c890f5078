// The Step once backward has ended, or failed.
#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "reducer/step.h"

namespace instep {

void Step::take_back_gradients() {
  if (std::exchange(has_taken_back_, true)) return;
  for (auto& [index, tensor] : late_grads_) std::swap(tensor, params()[index].grad());
}

void Step::separate_gradients() {
  for (auto& [index, original] : overlapping_) {
    at::Tensor& gradient = params()[index].grad();
    if (!gradient.defined() || gradient.requires_grad()) continue;
    original = std::exchange(gradient, gradient.clone());
  }
}

void Step::rejoin_gradients() {
  for (const auto& [index, original] : std::exchange(overlapping_, {})) {
    const Param& param = params()[index];
    if (!original.defined() || !param.grad().defined()) continue;
    const at::Tensor copy = std::exchange(param.grad(), original);
    if (!has_state(index, kDirty)) continue;
    param.snapshot = copy;
    param.put_back_snapshot();
  }
}

void Step::end_backward() {
  if (has_taken_back_) return;
  context_.record.backward_end = now();
  take_back_gradients();
  wait_for_producers();
  order_flags_ = context_.order_guard.end_backward();
}

bool Step::open() {
  end_backward();
  const Seconds start = now();
  if (phase_ == Phase::kHeld) post_begin();
  while (phase_ == Phase::kPosted) collect_begin(comm().watchdog());
  if (phase_ == Phase::kWithdrawn) return false;
  if (phase_ == Phase::kMismatched) {
    const uint64_t planned = context_.planner.digest();
    context_.agreement.settle(comm(), begin_headers_);
    if (context_.planner.digest() != planned) context_.planner.arrivals().begin_step(plan());
    run();
  }
  // Backward has ended and no bucket has started, so the counts of collectives must now be equal.
  if (!all_equal(begin_headers_, &Header::collectives)) {
    comm().require_equal_collectives(comm().exchange({.kind = OpKind::kEnd}));
  }
  context_.record.waiting += now() - start;
  return true;
}

// A dense addition travels as a late part, since its gradient may have left.
void Step::make_up_for_joined_ranks() {
  for (auto& [index, addition] : context_.earlier_means.take_additions(params(), begin_headers_)) {
    Param& param = params()[index];
    if (share() == 0 || !param.grad().defined()) continue;
    at::Tensor& part = param.grad().layout() == at::kStrided ? late_grads_[index] : param.grad();
    if (part.defined()) {
      part = part.add(addition);
    } else {
      part = addition.layout() == at::kStrided ? addition : addition.to_dense();
    }
    param.is_dirty = true;
  }
}

bool Step::has_gradient(size_t param) const {
  return !states_.empty() && (states_[param] & (kDense | kSparse)) != 0;
}

void Step::note_states() {
  const bool counts = share() != 0;
  states_.assign(params().size(), 0);
  for (size_t i = 0; i < params().size(); ++i) {
    if (!params()[i].is_planned()) continue;
    if (params()[i].is_dirty) {
      states_[i] |= kDirty;
    } else {
      context_.record.unused.push_back(i);
    }
    // A full bucket's gradients were dense, though its reduction may have freed them since.
    if (plan().bucket_of[i] < started_full_ && !without_gradient_.contains(i)) states_[i] |= kDense;
    if (const at::Tensor& gradient = params()[i].outgoing(); counts && gradient.defined()) {
      states_[i] |= gradient.layout() == at::kStrided ? kDense : kSparse;
    }
  }
  for (const auto& [index, part] : late_grads_) states_[index] |= kLateGrad;
}

void Step::post_end(size_t owed, bool failed) {
  context_.record.waiting -= now();  // until `collect_end`
  note_states();
  Header end_header{.kind = OpKind::kEnd,
                    .started = static_cast<uint32_t>(std::max(owed, started_)),
                    .buffers = context_.replica.buffer_digest(),
                    .detail = digest_of(states_)};
  if (failed) end_header.flags |= Header::kFailed;
  end_header.flags |= order_flags_;
  for (const auto& observer : context_.observers) observer->on_end_header(*this, end_header);
  comm().post_header(end_header);
}

void Step::collect_end() {
  end_headers_ = comm().collect_headers(comm().watchdog());
  context_.record.agreed = now();
  context_.record.waiting += context_.record.agreed;
  context_.order_guard.end_step(end_headers_);
  if (all_equal(end_headers_, &Header::detail)) return;
  for (const std::vector<uint8_t>& theirs : comm().gather(states_)) {
    std::ranges::transform(states_, theirs, states_.begin(), std::bit_or());
  }
}

void Step::check_order() {
  comm().require_equal_collectives(end_headers_);
  if (hold_ != Hold::kNone || ranks_with(end_headers_, Header::kInterleaved).empty()) return;
  const auto is_predicted = [&](const Headers& headers) {
    return ranks_with(headers, Header::kPredicted).size() == headers.size();
  };
  if (is_predicted(begin_headers_) && is_predicted(end_headers_)) return;
  if (are_alike(comm().gather(context_.order_guard.launch_order()))) return;
  const uint64_t step = comm().progress().steps + 1;
  comm().log().raise<DesyncError>(
      "order",
      is_predicted(begin_headers_)
          ? cat("in step ", step,
                " ranks issued a collective at different points of a backward whose graph had not\n"
                "changed, so it may have paired with a bucket of gradients. Restart the job, and "
                "issue\nit at the same point on every rank, or after backward.")
          : cat("a collective ran during backward for the first time in step ", step,
                ", on ranks whose graphs differ,\n"
                "so it may have paired with a bucket of gradients. Restart the job, and have the "
                "first\nbackward run such a collective too: buckets then keep out of its way."));
}

// Runs the End round, and catches up with the furthest rank.
void Step::close(bool failed) {
  context_.reduction->close(*this, failed);
  const size_t furthest = std::ranges::max(end_headers_, {}, &Header::started).started;
  while (started_ < furthest) start_next_bucket();
}

// Starts the buckets that no rank started, with only the parameters that some rank used.
void Step::start_the_rest() {
  RECORD_USER_SCOPE("instep::finish");
  std::vector<size_t> members;
  while (started_ < plan().buckets.size()) {
    members.clear();
    std::ranges::copy_if(plan().buckets[started_].members, std::back_inserter(members),
                         [&](size_t index) { return has_state(index, kDirty | kDense); });
    start_bucket(members);
  }
  for (size_t index = 0; index < states_.size(); ++index) {
    if (has_state(index, kLateGrad)) context_.reduction->add(*this, late_grads_[index], index);
  }
  averager().start();
}

void Step::complete() {
  averager().finish(comm().watchdog(), /*on_host=*/false);
  context_.reduction->finish(*this);
  // The mean is linear: the mean of the early parts plus the mean of the late ones.
  for (const auto& [index, part] : std::exchange(late_grads_, {})) {
    at::Tensor& gradient = params()[index].grad();
    if (part.defined()) gradient = gradient.defined() ? gradient.add_(part) : part;
    record_stream("instep::free_late_part", part);
  }
  rejoin_gradients();
}

void Step::send_buffers() {
  context_.buffers.clear();
  // Skip buffers whose shapes differ. The next forward finds out which ones they are.
  if (context_.replica.buffers().empty() || !all_equal(end_headers_, &Header::buffers)) return;
  // A rank that dropped its batch may have updated its statistics from it. So that rank is not the
  // root, and takes the root's buffers at once.
  const auto has_trained = [](const Header& header) {
    return header.kind == OpKind::kBegin && header.weight != 0;
  };
  const auto root = std::ranges::find_if(begin_headers_, has_trained);
  context_.buffers.receive(
      comm(), context_.replica,
      root == begin_headers_.end() ? 0 : static_cast<int>(root - begin_headers_.begin()));
  if (!has_trained(begin_header_)) context_.buffers.apply(context_.replica);
}

void Step::launch() {
  const at::NoGradGuard no_grad;
  separate_gradients();
  make_up_for_joined_ranks();
  if (share() == 0) {
    const bool drops_all = averager().weights().nobody_counts();
    for (const Param& param : params()) {
      if (param.is_planned() && (param.is_dirty || drops_all)) param.grad().reset();
    }
  }
  if (!plan().buckets.empty() && is_shared(0)) comm().watchdog().poll_liveness();
  // Buckets that were aborted to free this rank have ended with garbage.
  if (has_shared_buckets_) comm().watchdog().raise_if_announced();
  const Seconds overlapped = context_.record.communication;
  pump();
  context_.record.communication = overlapped;  // the time since backward's end counts as a whole

  close(/*failed=*/false);
  if (const Ranks failed = ranks_with(end_headers_, Header::kFailed); !failed.empty()) {
    complete();
    comm().log().raise<Agreed<DesyncError>>(
        "failed",
        cat("backward raised on ", name_ranks(failed), " in step ", comm().progress().steps + 1,
            ", so the gradients were not averaged.\nThe cause is in that rank's own output. To go "
            "on, every rank must clear its gradients\nand start the next batch."),
        {{"ranks", failed}});
  }
  start_the_rest();
  for (const auto& observer : context_.observers) observer->on_launched(*this);
  comm().transports().poll();
}

void Step::finish() {
  {
    RECORD_USER_SCOPE("instep::finish");
    const at::NoGradGuard no_grad;
    complete();
    for (size_t i = 0; i < params().size(); ++i) {
      if (params()[i].is_planned()) params()[i].is_dirty = false;
      params()[i].was_used = has_state(i, kDirty);
    }
    send_buffers();
  }
  context_.record.bytes = averager().bytes();
  for (const auto& observer : context_.observers) observer->on_averaged(*this);
  context_.earlier_means.end_step(params());
}

void Step::fail() {
  const at::NoGradGuard no_grad;
  if (!open()) return;
  separate_gradients();
  close(/*failed=*/true);
  complete();
}

void Step::abandon() {
  take_back_gradients();
  if (!comm().has_stray_writes() && !context_.reduction->has_stray_writes()) return;
  // The backend keeps the memory that it may still write. On the CPU the user gets a copy, but on
  // an accelerator even that might wait for the stalled stream.
  const at::NoGradGuard no_grad;
  for (size_t bucket = 0; bucket < started_; ++bucket) {
    for (const size_t index : plan().buckets[bucket].members) {
      at::Tensor& gradient = params()[index].outgoing();
      if (gradient.defined()) gradient = gradient.is_cpu() ? gradient.clone() : at::Tensor();
    }
  }
}

}  // namespace instep
