#include "reducer/step_driver.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace instep {

StepDriver::StepDriver(StepContext& step_context, Header begin_header, Headers begin_headers)
    : Step(step_context, begin_header, std::move(begin_headers)) {
  for (const size_t index : context_.replica.overlapping_gradients()) overlapping_[index];
}

bool StepDriver::has_all_gradients() const {
  return std::ranges::all_of(params(), [](const Param& param) {
    return param.is_dirty || !param.tensor().requires_grad();
  });
}

void StepDriver::before_gradient(size_t param) {
  // Until a bucket has started, `param` may be an index from before the last set_params.
  if (started() > 0 && plan().bucket_of[param] < started() && !late_grads_.contains(param)) {
    late_grads_[param] = std::exchange(params()[param].grad(), {});
  }
}

void StepDriver::after_gradient(size_t param, bool may_leave) {
  const size_t bucket = plan().bucket_of[param];
  if (bucket == Plan::kNoBucket) return;
  const at::Tensor& gradient = params()[param].grad();
  if (gradient.defined()) {
    if (gradient.layout() != at::kStrided) return;
    if (!gradient.is_cpu()) producers_.add(current_stream(gradient.device()));
  }
  if (overlapping_.contains(param)) return;
  may_leave = may_leave && !params()[param].is_delayed;
  if (may_leave) context_.order_guard.arrived(param);
  if (!gradient.defined()) {
    // A backward function returned None, as SyncBatchNorm's does for an empty batch. The bucket
    // must start where the other ranks' do all the same.
    if (!may_leave || !begin_header_.has(Header::kPredicted) || bucket < started()) return;
    without_gradient_.insert(param);
  }
  if (may_leave) context_.planner.arrivals().arrived(plan(), param);
  if (gradient.defined() && bucket >= started() && !gradient.requires_grad()) {
    context_.reduction->receive(*this, param);
  }
  if (may_leave) pump();
}

void StepDriver::take_back_gradients() {
  if (std::exchange(has_taken_back_, true)) return;
  for (auto& [index, tensor] : late_grads_) std::swap(tensor, params()[index].grad());
}

void StepDriver::separate_gradients() {
  for (auto& [index, original] : overlapping_) {
    at::Tensor& gradient = params()[index].grad();
    if (!gradient.defined() || gradient.requires_grad()) continue;
    original = std::exchange(gradient, gradient.clone());
  }
}

void StepDriver::rejoin_gradients() {
  for (const auto& [index, original] : std::exchange(overlapping_, {})) {
    const Param& param = params()[index];
    if (!original.defined() || !param.grad().defined()) continue;
    const at::Tensor copy = std::exchange(param.grad(), original);
    if (!end_round().has_state(index, kDirty)) continue;
    param.snapshot = copy;
    param.put_back_snapshot();
  }
}

void StepDriver::end_backward() {
  if (has_taken_back_) return;
  context_.record.backward_end = now();
  take_back_gradients();
  wait_for_producers();
  order_flags_ = context_.order_guard.end_backward();
}

bool StepDriver::open() {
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
void StepDriver::make_up_for_joined_ranks() {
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

// Runs the End round, and catches up with the furthest rank.
void StepDriver::close(bool failed) {
  context_.reduction->close(*this, failed);
  const size_t furthest = std::ranges::max(end_round().headers(), {}, &Header::started).started;
  while (started() < furthest) start_next_bucket();
}

// Starts the buckets that no rank started, with only the parameters that some rank used.
void StepDriver::start_the_rest() {
  RECORD_USER_SCOPE("instep::finish");
  std::vector<size_t> members;
  while (started() < plan().buckets.size()) {
    members.clear();
    std::ranges::copy_if(
        plan().buckets[started()].members, std::back_inserter(members),
        [&](size_t index) { return end_round().has_state(index, kDirty | kDense); });
    start_bucket(members);
  }
  for (size_t index = 0; index < params().size(); ++index) {
    if (end_round().has_state(index, kLateGrad))
      context_.reduction->add(*this, late_grads_[index], index);
  }
  averager().start();
}

void StepDriver::complete() {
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

void StepDriver::send_buffers() {
  context_.buffers.clear();
  // Skip buffers whose shapes differ. The next forward finds out which ones they are.
  if (context_.replica.buffers().empty() || !all_equal(end_round().headers(), &Header::buffers))
    return;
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

void StepDriver::launch() {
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
  if (const Ranks failed = ranks_with(end_round().headers(), Header::kFailed); !failed.empty()) {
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

void StepDriver::finish() {
  {
    RECORD_USER_SCOPE("instep::finish");
    const at::NoGradGuard no_grad;
    complete();
    for (size_t i = 0; i < params().size(); ++i) {
      if (params()[i].is_planned()) params()[i].is_dirty = false;
      params()[i].was_used = end_round().has_state(i, kDirty);
    }
    send_buffers();
  }
  context_.record.bytes = averager().bytes();
  for (const auto& observer : context_.observers) observer->on_averaged(*this);
  context_.earlier_means.end_step(params());
}

void StepDriver::fail() {
  const at::NoGradGuard no_grad;
  if (!open()) return;
  separate_gradients();
  close(/*failed=*/true);
  complete();
}

void StepDriver::abandon() {
  take_back_gradients();
  if (!comm().has_stray_writes() && !context_.reduction->has_stray_writes()) return;
  // The backend keeps the memory that it may still write. On the CPU the user gets a copy, but on
  // an accelerator even that might wait for the stalled stream.
  const at::NoGradGuard no_grad;
  for (size_t bucket = 0; bucket < started(); ++bucket) {
    for (const size_t index : plan().buckets[bucket].members) {
      at::Tensor& gradient = params()[index].outgoing();
      if (gradient.defined()) gradient = gradient.is_cpu() ? gradient.clone() : at::Tensor();
    }
  }
}

}  // namespace instep
