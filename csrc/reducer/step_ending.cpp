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

bool Step::open(Channel& channel) {
  end_backward();
  channel_ = &channel;
  const Seconds start = now();
  if (phase_ == Phase::kHeld) {
    channel.post_header(opening_);
    phase_ = Phase::kOpening;
  }
  while (phase_ == Phase::kOpening) {
    openings_ = channel.collect_headers();
    if (!has_withdrawals(openings_)) {
      phase_ = Phase::kDisputed;
    } else if (is_tentative()) {
      return false;
    } else {
      channel.post_header(opening_);
    }
  }
  if (phase_ == Phase::kDisputed) {
    const uint64_t planned = shop_.planner.digest();
    shop_.agreement.settle(channel, openings_);
    if (shop_.planner.digest() != planned) shop_.planner.arrivals().begin_step(plan());
    run();
  }
  // These ranks have now issued all that their backwards will, and no bucket has started.
  if (!all_equal(openings_, &Header::collectives)) {
    channel.post_header({.purpose = Purpose::kEnd});
    channel.require_equal_collectives(channel.collect_headers());
  }
  shop_.record.waiting += now() - start;
  return true;
}

void Step::take_back_gradients() {
  if (std::exchange(has_taken_back_, true)) return;
  for (auto& [index, tensor] : aside_) std::swap(tensor, shop_.replica.params()[index].grad());
}

void Step::end_backward() {
  if (has_taken_back_) return;
  shop_.record.backward_end = now();
  take_back_gradients();
  wait_for_producers();
  is_interleaved_ = shop_.interleaving.end_backward();
}

void Step::drop_own_contribution() {
  const bool drops_all = means_->shares().nobody_counts();
  for (Param& param : shop_.replica.params()) {
    if (param.is_planned() && (param.is_fresh || drops_all)) param.grad().reset();
    if (drops_all && param.sharding.shard) param.sharding.shard->clear();
  }
}

void Step::check_order(const Headers& endings) {
  shop_.interleaving.end_step(endings);
  // A hook may issue collectives at any time, from its callbacks.
  if (shop_.destination.takes_whole_buckets()) return;
  channel_->require_equal_collectives(endings);
  if (hold_ != Hold::kNone || ranks_with(endings, Header::kInterleaved).empty()) return;
  const auto places = channel_->gather(shop_.interleaving.places());
  if (std::ranges::count(places, places.front()) == std::ssize(places)) return;
  channel_->log().raise<DesyncError>(
      "order",
      cat("a collective ran during backward for the first time in step ",
          channel_->vigil().station().steps + 1, ", on ranks whose graphs differ,\n",
          "so it may have paired with a bucket of gradients. Restart the job, and have the first\n",
          "backward run such a collective too: buckets then keep out of its way."));
}

void Step::note_states() {
  std::vector<Param>& params = shop_.replica.params();
  const bool counts = share() != 0;
  states_.assign(params.size(), 0);
  for (size_t i = 0; i < params.size(); ++i) {
    if (!params[i].is_planned()) continue;
    const at::Tensor& gradient = params[i].outgoing();
    if (params[i].is_fresh) {
      states_[i] |= kFresh;
    } else {
      shop_.record.unused.push_back(i);
    }
    if (counts && gradient.defined())
      states_[i] |= gradient.layout() == at::kStrided ? kDense : kSparse;
    // Its bucket was full, and may have taken it away.
    if (means_->sends_to_owners() && plan().bucket_of[i] < started_) states_[i] |= kDense;
  }
  for (const auto& [index, part] : aside_) states_[index] |= kAgain;
}

// How many buckets a peer may start and then wait for before its backward ends, in any step.
size_t Step::buckets_owed() const {
  if (means_->shares().nobody_counts()) return 0;
  if (shop_.destination.takes_whole_buckets()) return plan().buckets.size();
  const bool overlaps_on_shared = hold_ == Hold::kNone && channel_->shared_kinds().any();
  return overlaps_on_shared || means_->sends_to_owners() ? plan().timely : 0;
}

void Step::send_owed_buckets(size_t end, bool failed) {
  std::vector<Param>& params = shop_.replica.params();
  const bool to_owners = means_->sends_to_owners();
  const auto is_missing = [&](size_t index) { return !params[index].outgoing().defined(); };
  while (started_ < end) {
    const std::vector<size_t>& members = plan().buckets[started_].members;
    std::vector<size_t> missing;
    std::ranges::copy_if(members, std::back_inserter(missing), is_missing);
    if (to_owners) {
      // So that the zeros for missing gradients take up one bucket at a time.
      if (!missing.empty() || !is_on_accelerator(started_)) drain(channel_->vigil());
    } else if (!failed) {
      for (const size_t index : members) {
        if (has(states_[index], kFresh | kDense)) continue;
        const at::Tensor& gradient = params[index].grad();
        maybe_unused_[index] = gradient.defined() ? gradient.clone() : gradient;
      }
    }
    start_bucket(members);
    channel_->transport().poll();
    if (!failed || missing.empty()) continue;
    // Backward may have run out of memory, so its zeros go as soon as they have been sent.
    drain(channel_->vigil());
    for (const size_t index : missing) params[index].grad().reset();
  }
  const auto is_cpu = [](c10::Device device) { return device.is_cpu(); };
  if (to_owners && std::ranges::any_of(shop_.replica.devices(), is_cpu)) {
    drain(channel_->vigil());  // an engine may move only while its rank waits for it
  } else {
    channel_->transport().read_all(channel_->vigil());
  }
}

// A parameter that no rank used keeps the gradient that it had, as if its bucket had not gone.
void Step::restore_unused() {
  for (const auto& [index, before] : std::exchange(maybe_unused_, {})) {
    if (has(states_[index], kFresh | kDense)) continue;
    at::Tensor& gradient = shop_.replica.params()[index].grad();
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
  const bool is_hooked = shop_.destination.takes_whole_buckets();
  const size_t owed = is_hooked ? 0 : buckets_owed();
  const bool has_more = started_ < owed;
  Transport& transport = channel_->transport();
  Header ending{.purpose = Purpose::kEnd,
                .flags = static_cast<uint16_t>(failed ? Header::kFailed : 0),
                .started = static_cast<uint32_t>(std::max(owed, started_)),
                .buffers = shop_.replica.buffer_digest(),
                .detail = digest_of(states_)};
  if (transport.has_read_all() && !has_more) {
    ending.flags |= Header::kAllRead;
    ending.suspect = transport.take_suspect().value_or(-1);
  }
  shop_.drift.sign(ending, shop_.replica, channel_->vigil().station().steps);
  // A joined rank's optimizer stands still, so its parameters fall behind on purpose.
  if (opening_.has(Header::kJoined)) ending.flags |= Header::kUnchecked;
  if (is_interleaved_) ending.flags |= Header::kInterleaved;

  channel_->post_header(ending);
  // Nobody waits for buckets that are held, so those can go once the order is known to be right.
  const bool is_held = owed > 0 && hold_ != Hold::kNone && is_shared(0);
  if (owed > 0 && !is_held) send_owed_buckets(owed, failed);
  const Headers endings = channel_->collect_headers();
  shop_.record.agreed = now();
  check_order(endings);
  if (is_held) send_owed_buckets(owed, failed);
  if (!all_equal(endings, &Header::detail)) {
    for (const States& theirs : channel_->gather(states_)) {
      std::ranges::transform(states_, theirs, states_.begin(), std::bit_or());
    }
  }
  for (size_t i = 0; owed > 0 && means_->sends_to_owners() && i < states_.size(); ++i) {
    if (plan().bucket_of[i] >= started_) continue;
    // It went as zeros, or was made dense.
    if (!has_any(states_[i])) shop_.replica.params()[i].grad().reset();
    if (has(states_[i], kSparse)) states_[i] |= kDense;
  }
  const size_t furthest = std::ranges::max(endings, {}, &Header::started).started;
  while (started_ < furthest) start_bucket(plan().buckets[started_].members);
  return endings;
}

// Of the buckets that no rank started, only the parameters that some rank used.
void Step::start_the_rest() {
  std::vector<size_t> members;
  while (started_ < plan().buckets.size()) {
    members.clear();
    std::ranges::copy_if(plan().buckets[started_].members, std::back_inserter(members),
                         [&](size_t index) { return has(states_[index], kFresh | kDense); });
    start_bucket(members);
  }
  for (size_t index = 0; index < states_.size(); ++index) {
    if (has(states_[index], kAgain))
      means_->add(aside_[index], shop_.replica.params()[index], index);
  }
  means_->start();
}

void Step::check_values(Headers endings, bool has_started_more) {
  const uint64_t step = channel_->vigil().station().steps;
  if (!shop_.non_finite.is_open(step)) return;
  const bool is_final = !has_started_more && std::ranges::all_of(endings, [&](const Header& h) {
    return h.has(Header::kAllRead) && h.started == endings.front().started;
  });
  if (!is_final) {
    Transport& transport = channel_->transport();
    transport.read_all(channel_->vigil());
    const int64_t earlier = endings[channel_->rank()].suspect;
    const int64_t suspect = earlier >= 0 ? earlier : transport.take_suspect().value_or(-1);
    channel_->post_header({.purpose = Purpose::kRead, .suspect = suspect});
    endings = channel_->collect_headers();
  }
  warn_of_non_finite(endings, shop_.replica, step, shop_.non_finite, channel_->log());
}

void Step::put_back_snapshots() {
  for (const Param& param : shop_.replica.params()) {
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
  means_->finish();
  if (!shop_.non_finite.is_open(channel_->vigil().station().steps))
    channel_->transport().take_suspect();
  shop_.destination.finish(shop_.replica, plan(), states_, channel_->vigil());
  channel_->set_hook_in_flight(false);
  put_back_snapshots();
  restore_unused();
  // The mean is linear: the mean of the early parts plus the mean of the late ones.
  for (const auto& [index, part] : std::exchange(aside_, {})) {
    at::Tensor& gradient = shop_.replica.params()[index].grad();
    if (part.defined()) gradient = gradient.defined() ? gradient.add_(part) : part;
    record_stream("instep::free_late_part", part);
  }
}

void Step::send_buffers() {
  shop_.buffers.clear();
  // Buffers that a forward resized may yet be reset before the next, which does insist on a match.
  if (shop_.replica.buffers().empty() || !all_equal(endings_, &Header::buffers)) return;
  // The statistics of a rank that dropped its batch may have seen it. So that rank is not the root,
  // and takes the root's at once.
  const auto has_trained = [](const Header& header) {
    return header.purpose == Purpose::kBegin && header.weight != 0;
  };
  const auto root = std::ranges::find_if(openings_, has_trained);
  shop_.buffers.receive(*channel_, shop_.replica,
                        root == openings_.end() ? 0 : static_cast<int>(root - openings_.begin()));
  if (!has_trained(opening_)) shop_.buffers.apply(shop_.replica);
}

// Before End, because another rank's hook may be blocked until ours has run.
void Step::run_remaining_hooks() {
  while (started_ < buckets_owed()) start_bucket(plan().buckets[started_].members);
}

void Step::launch() {
  RECORD_USER_SCOPE("instep::finish");
  const at::NoGradGuard no_grad;
  Channel& channel = *channel_;
  StepRecord& record = shop_.record;
  if (share() == 0) drop_own_contribution();
  if (!plan().buckets.empty() && is_shared(0)) channel.vigil().patrol();
  const bool is_hooked = shop_.destination.takes_whole_buckets();
  if (is_hooked) run_remaining_hooks();
  const Seconds overlapped = record.communication;
  pump();
  record.communication = overlapped;  // the time since backward's end is counted as a whole

  const Seconds closing = now();
  endings_ = close(/*failed=*/false);
  record.waiting += record.agreed - closing;
  if (const Ranks failed = ranks_with(endings_, Header::kFailed); !failed.empty()) {
    complete();
    channel.log().raise<FailedStepError>(
        "failed",
        cat("backward raised on ", name_ranks(failed), " in step ",
            channel.vigil().station().steps + 1,
            ", so the gradients were not averaged.\nThe cause is in that rank's own output. To go "
            "on, every rank must clear its gradients\nand start the next batch."),
        {{"ranks", failed}});
  }

  const uint64_t bytes_before = means_->bytes();
  start_the_rest();
  check_values(endings_, means_->bytes() != bytes_before);
  channel.transport().poll();
}

void Step::finish() {
  RECORD_USER_SCOPE("instep::finish");
  const at::NoGradGuard no_grad;
  Channel& channel = *channel_;
  complete();
  const bool is_hooked = shop_.destination.takes_whole_buckets();
  std::vector<Param>& params = shop_.replica.params();
  for (size_t i = 0; i < params.size(); ++i) {
    if (!is_hooked && has(states_[i], kFresh | kSparse) && !has(states_[i], kDense)) {
      params[i].grad() = mean_of_sparse(channel, params[i], means_->shares());
    }
    if (params[i].is_planned()) params[i].is_fresh = false;
    params[i].was_used = has(states_[i], kFresh);
  }
  send_buffers();
  shop_.drift.judge(endings_, channel, shop_.replica, channel.vigil().station().steps);
  shop_.record.bytes = means_->bytes();
}

void Step::fail(Channel& channel) {
  const at::NoGradGuard no_grad;
  if (!open(channel)) return;
  // A hook may step an optimizer, so on the CPU it runs only if another rank's has.
  if (shop_.destination.takes_whole_buckets() && channel.shared_kinds().accelerator) {
    run_remaining_hooks();
  }
  close(/*failed=*/true);
  complete();
}

void Step::abandon() {
  take_back_gradients();
  if (channel_ == nullptr) return;
  const bool is_settled = channel_->transport().abandon();
  if (is_settled && !shop_.destination.takes_whole_buckets()) return;
  // The backend keeps the memory that it may still write. On the CPU the user gets a copy, but on
  // an accelerator even that might wait for the stalled stream.
  const at::NoGradGuard no_grad;
  for (size_t bucket = 0; bucket < started_; ++bucket) {
    for (const size_t index : plan().buckets[bucket].members) {
      at::Tensor& gradient = shop_.replica.params()[index].outgoing();
      if (gradient.defined()) gradient = gradient.is_cpu() ? gradient.clone() : at::Tensor();
    }
  }
}

}  // namespace instep
