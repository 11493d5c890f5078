// The Step once backward has ended, or failed.
#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "base/digest.h"
#include "comm/sparse.h"
#include "reducer/step.h"

namespace instep {
namespace {

bool has(uint8_t state, uint8_t all_of) {
  return (state & all_of) == all_of;
}

}  // namespace

bool Step::open(Communicator& comm) {
  end_backward();
  comm_ = &comm;
  const Seconds start = now();
  if (phase_ == Phase::kHeld) {
    comm.post_header(begin_header_);
    phase_ = Phase::kPosted;
  }
  while (phase_ == Phase::kPosted) {
    begin_headers_ = comm.collect_headers();
    if (!has_withdrawals(begin_headers_)) {
      phase_ = Phase::kMismatched;
    } else if (is_tentative()) {
      return false;
    } else {
      comm.post_header(begin_header_);
    }
  }
  if (phase_ == Phase::kMismatched) {
    const uint64_t planned = context_.planner.digest();
    context_.agreement.settle(comm, begin_headers_);
    if (context_.planner.digest() != planned) context_.planner.arrivals().begin_step(plan());
    run();
  }
  // Backward has ended and no bucket has started, so the counts of collectives must now be equal.
  if (!all_equal(begin_headers_, &Header::collectives)) {
    comm.post_header({.kind = OpKind::kEnd});
    comm.require_equal_collectives(comm.collect_headers());
  }
  context_.record.waiting += now() - start;
  return true;
}

void Step::take_back_gradients() {
  if (std::exchange(has_taken_back_, true)) return;
  for (auto& [index, tensor] : late_grads_)
    std::swap(tensor, context_.replica.params()[index].grad());
}

void Step::end_backward() {
  if (has_taken_back_) return;
  context_.record.backward_end = now();
  take_back_gradients();
  wait_for_producers();
  is_interleaved_ = context_.order_guard.end_backward();
}

void Step::drop_own_contribution() {
  const bool drops_all = averager_->weights().nobody_counts();
  for (Param& param : context_.replica.params()) {
    if (param.is_planned() && (param.is_dirty || drops_all)) param.grad().reset();
    if (drops_all && param.sharding.shard) param.sharding.shard->clear();
  }
}

void Step::check_order(const Headers& end_headers) {
  context_.order_guard.end_step(end_headers);
  // A hook may issue collectives at any time, from its callbacks.
  if (context_.reduction.takes_whole_buckets()) return;
  comm_->require_equal_collectives(end_headers);
  if (hold_ != Hold::kNone || ranks_with(end_headers, Header::kInterleaved).empty()) return;
  const auto positions = comm_->gather(context_.order_guard.positions());
  if (std::ranges::count(positions, positions.front()) == std::ssize(positions)) return;
  comm_->log().raise<DesyncError>(
      "order",
      cat("a collective ran during backward for the first time in step ",
          comm_->watchdog().progress().steps + 1, ", on ranks whose graphs differ,\n",
          "so it may have paired with a bucket of gradients. Restart the job, and have the first\n",
          "backward run such a collective too: buckets then keep out of its way."));
}

void Step::note_states() {
  std::vector<Param>& params = context_.replica.params();
  const bool counts = share() != 0;
  states_.assign(params.size(), 0);
  for (size_t i = 0; i < params.size(); ++i) {
    if (!params[i].is_planned()) continue;
    const at::Tensor& gradient = params[i].outgoing();
    if (params[i].is_dirty) {
      states_[i] |= kDirty;
    } else {
      context_.record.unused.push_back(i);
    }
    if (counts && gradient.defined())
      states_[i] |= gradient.layout() == at::kStrided ? kDense : kSparse;
    // Reduce-scatter has already freed `.grad`, so count the parameter as used.
    if (averager_->reduce_scatters() && plan().bucket_of[i] < started_) states_[i] |= kDense;
  }
  for (const auto& [index, part] : late_grads_) states_[index] |= kLateGrad;
}

// How many buckets a peer may start and then wait for before its backward ends, in any step.
size_t Step::buckets_owed() const {
  if (averager_->weights().nobody_counts()) return 0;
  if (context_.reduction.takes_whole_buckets()) return plan().buckets.size();
  const bool overlaps_on_shared = hold_ == Hold::kNone && comm_->shared_kinds().any();
  return overlaps_on_shared || averager_->reduce_scatters() ? plan().early_buckets : 0;
}

void Step::send_owed_buckets(size_t end, bool failed) {
  std::vector<Param>& params = context_.replica.params();
  const bool reduce_scatters = averager_->reduce_scatters();
  const auto is_missing = [&](size_t index) { return !params[index].outgoing().defined(); };
  while (started_ < end) {
    const std::vector<size_t>& members = plan().buckets[started_].members;
    std::vector<size_t> missing;
    std::ranges::copy_if(members, std::back_inserter(missing), is_missing);
    if (reduce_scatters) {
      // So that the zeros for missing gradients take up one bucket at a time.
      if (!missing.empty() || !is_on_accelerator(started_)) drain(comm_->watchdog());
    } else if (!failed) {
      for (const size_t index : members) {
        if (has(states_[index], kDirty | kDense)) continue;
        const at::Tensor& gradient = params[index].grad();
        maybe_unused_[index] = gradient.defined() ? gradient.clone() : gradient;
      }
    }
    start_bucket(members);
    comm_->transport().poll();
    if (!failed || missing.empty()) continue;
    // Backward may have run out of memory, so its zeros go as soon as they have been sent.
    drain(comm_->watchdog());
    for (const size_t index : missing) params[index].grad().reset();
  }
  const auto is_cpu = [](c10::Device device) { return device.is_cpu(); };
  if (reduce_scatters && std::ranges::any_of(context_.replica.devices(), is_cpu)) {
    drain(comm_->watchdog());  // with no worker thread, data moves only while this rank waits
  } else {
    comm_->transport().read_all(comm_->watchdog());
  }
}

// A parameter that no rank used keeps the gradient that it had, as if its bucket had not gone.
void Step::restore_unused() {
  for (const auto& [index, before] : std::exchange(maybe_unused_, {})) {
    if (has(states_[index], kDirty | kDense)) continue;
    at::Tensor& gradient = context_.replica.params()[index].grad();
    if (before.defined() && before.layout() == at::kStrided) {
      gradient.copy_(before);
    } else {
      gradient = before;
    }
  }
}

// Runs the End round, catches up with the furthest rank, and leaves all ranks' states combined.
Headers Step::close(bool failed) {
  note_states();
  const bool is_hooked = context_.reduction.takes_whole_buckets();
  const size_t owed = is_hooked ? 0 : buckets_owed();
  const bool has_more = started_ < owed;
  Transport& transport = comm_->transport();
  Header end_header{.kind = OpKind::kEnd,
                    .flags = static_cast<uint16_t>(failed ? Header::kFailed : 0),
                    .started = static_cast<uint32_t>(std::max(owed, started_)),
                    .buffers = context_.replica.buffer_digest(),
                    .detail = digest_of(states_)};
  if (transport.has_read_all() && !has_more) {
    end_header.flags |= Header::kAllRead;
    end_header.non_finite = transport.take_non_finite().value_or(-1);
  }
  context_.drift.sign(end_header, context_.replica, comm_->watchdog().progress().steps);
  // A joined rank's optimizer stands still, so its parameters fall behind on purpose.
  if (begin_header_.has(Header::kJoined)) end_header.flags |= Header::kUnchecked;
  if (is_interleaved_) end_header.flags |= Header::kInterleaved;

  comm_->post_header(end_header);
  // No peer waits for held buckets, so send those only after the order has been checked.
  const bool is_held = owed > 0 && hold_ != Hold::kNone && is_shared(0);
  if (owed > 0 && !is_held) send_owed_buckets(owed, failed);
  const Headers end_headers = comm_->collect_headers();
  context_.record.agreed = now();
  check_order(end_headers);
  if (is_held) send_owed_buckets(owed, failed);
  if (!all_equal(end_headers, &Header::detail)) {
    for (const States& theirs : comm_->gather(states_)) {
      std::ranges::transform(states_, theirs, states_.begin(), std::bit_or());
    }
  }
  for (size_t i = 0; owed > 0 && averager_->reduce_scatters() && i < states_.size(); ++i) {
    if (plan().bucket_of[i] >= started_) continue;
    // The bucket has gone, with zeros for a missing gradient and a sparse one made dense.
    if (!has_any(states_[i])) context_.replica.params()[i].grad().reset();
    if (has(states_[i], kSparse)) states_[i] |= kDense;
  }
  const size_t furthest = std::ranges::max(end_headers, {}, &Header::started).started;
  while (started_ < furthest) start_bucket(plan().buckets[started_].members);
  return end_headers;
}

// Starts the buckets that no rank started, with only the parameters that some rank used.
void Step::start_the_rest() {
  std::vector<size_t> members;
  while (started_ < plan().buckets.size()) {
    members.clear();
    std::ranges::copy_if(plan().buckets[started_].members, std::back_inserter(members),
                         [&](size_t index) { return has(states_[index], kDirty | kDense); });
    start_bucket(members);
  }
  for (size_t index = 0; index < states_.size(); ++index) {
    if (has(states_[index], kLateGrad))
      averager_->add(late_grads_[index], context_.replica.params()[index], index);
  }
  averager_->start();
}

void Step::check_values(Headers end_headers, bool has_started_more) {
  const uint64_t step = comm_->watchdog().progress().steps;
  if (!context_.non_finite_limit.is_open(step)) return;
  const bool is_final = !has_started_more && std::ranges::all_of(end_headers, [&](const Header& h) {
    return h.has(Header::kAllRead) && h.started == end_headers.front().started;
  });
  if (!is_final) {
    Transport& transport = comm_->transport();
    transport.read_all(comm_->watchdog());
    const int64_t earlier = end_headers[comm_->rank()].non_finite;
    const int64_t non_finite = earlier >= 0 ? earlier : transport.take_non_finite().value_or(-1);
    comm_->post_header({.kind = OpKind::kNonFinite, .non_finite = non_finite});
    end_headers = comm_->collect_headers();
  }
  warn_of_non_finite(end_headers, context_.replica, step, context_.non_finite_limit, comm_->log());
}

void Step::put_back_snapshots() {
  for (const Param& param : context_.replica.params()) {
    if (!param.snapshot.defined()) continue;
    const at::Tensor result = std::exchange(param.snapshot, {});
    at::Tensor& gradient = param.grad();
    if (!gradient.defined() || gradient.layout() != at::kStrided) {
      gradient = result;
      continue;
    }
    gradient.copy_(result);
    record_stream("instep::free_snapshot", result);
  }
}

void Step::complete() {
  averager_->finish();
  if (!context_.non_finite_limit.is_open(comm_->watchdog().progress().steps))
    comm_->transport().take_non_finite();
  context_.reduction.finish(context_.replica, plan(), states_, comm_->watchdog());
  comm_->set_hook_in_flight(false);
  put_back_snapshots();
  restore_unused();
  // The mean is linear: the mean of the early parts plus the mean of the late ones.
  for (const auto& [index, part] : std::exchange(late_grads_, {})) {
    at::Tensor& gradient = context_.replica.params()[index].grad();
    if (part.defined()) gradient = gradient.defined() ? gradient.add_(part) : part;
    record_stream("instep::free_late_part", part);
  }
}

void Step::send_buffers() {
  context_.buffers.clear();
  // Skip buffers whose shapes differ. The next forward requires a match, but they may yet be reset.
  if (context_.replica.buffers().empty() || !all_equal(end_headers_, &Header::buffers)) return;
  // A rank that dropped its batch may have updated its statistics from it. So that rank is not the
  // root, and takes the root's buffers at once.
  const auto has_trained = [](const Header& header) {
    return header.kind == OpKind::kBegin && header.weight != 0;
  };
  const auto root = std::ranges::find_if(begin_headers_, has_trained);
  context_.buffers.receive(
      *comm_, context_.replica,
      root == begin_headers_.end() ? 0 : static_cast<int>(root - begin_headers_.begin()));
  if (!has_trained(begin_header_)) context_.buffers.apply(context_.replica);
}

// Runs before the End round, because another rank's hook may be blocked until ours has run.
void Step::run_remaining_hooks() {
  while (started_ < buckets_owed()) start_bucket(plan().buckets[started_].members);
}

void Step::launch() {
  RECORD_USER_SCOPE("instep::finish");
  const at::NoGradGuard no_grad;
  Communicator& comm = *comm_;
  StepRecord& record = context_.record;
  if (share() == 0) drop_own_contribution();
  if (!plan().buckets.empty() && is_shared(0)) comm.watchdog().poll_liveness();
  const bool is_hooked = context_.reduction.takes_whole_buckets();
  if (is_hooked) run_remaining_hooks();
  const Seconds overlapped = record.communication;
  pump();
  record.communication = overlapped;  // the time since backward's end is counted as a whole

  const Seconds closing = now();
  end_headers_ = close(/*failed=*/false);
  record.waiting += record.agreed - closing;
  if (const Ranks failed = ranks_with(end_headers_, Header::kFailed); !failed.empty()) {
    complete();
    comm.log().raise<FailedStepError>(
        "failed",
        cat("backward raised on ", name_ranks(failed), " in step ",
            comm.watchdog().progress().steps + 1,
            ", so the gradients were not averaged.\nThe cause is in that rank's own output. To go "
            "on, every rank must clear its gradients\nand start the next batch."),
        {{"ranks", failed}});
  }

  const uint64_t bytes_before = averager_->bytes();
  start_the_rest();
  check_values(end_headers_, averager_->bytes() != bytes_before);
  comm.transport().poll();
}

void Step::finish() {
  RECORD_USER_SCOPE("instep::finish");
  const at::NoGradGuard no_grad;
  Communicator& comm = *comm_;
  complete();
  const bool is_hooked = context_.reduction.takes_whole_buckets();
  std::vector<Param>& params = context_.replica.params();
  for (size_t i = 0; i < params.size(); ++i) {
    if (!is_hooked && has(states_[i], kDirty | kSparse) && !has(states_[i], kDense)) {
      params[i].grad() = mean_of_sparse(comm, params[i], averager_->weights());
    }
    if (params[i].is_planned()) params[i].is_dirty = false;
    params[i].was_used = has(states_[i], kDirty);
  }
  send_buffers();
  context_.drift.compare(end_headers_, comm, context_.replica, comm.watchdog().progress().steps);
  context_.record.bytes = averager_->bytes();
}

void Step::fail(Communicator& comm) {
  const at::NoGradGuard no_grad;
  if (!open(comm)) return;
  // A hook may step an optimizer, so on the CPU it runs only if another rank's has.
  if (context_.reduction.takes_whole_buckets() && comm.shared_kinds().accelerator) {
    run_remaining_hooks();
  }
  close(/*failed=*/true);
  complete();
}

void Step::abandon() {
  take_back_gradients();
  if (comm_ == nullptr) return;
  const bool is_settled = comm_->transport().abandon();
  if (is_settled && !context_.reduction.takes_whole_buckets()) return;
  // The backend keeps the memory that it may still write. On the CPU the user gets a copy, but on
  // an accelerator even that might wait for the stalled stream.
  const at::NoGradGuard no_grad;
  for (size_t bucket = 0; bucket < started_; ++bucket) {
    for (const size_t index : plan().buckets[bucket].members) {
      at::Tensor& gradient = context_.replica.params()[index].outgoing();
      if (gradient.defined()) gradient = gradient.is_cpu() ? gradient.clone() : at::Tensor();
    }
  }
}

}  // namespace instep
