#include "reducer/step.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

#include "base/digest.h"

namespace instep {

Step::Step(StepContext& step_context, Header begin_header, Headers begin_headers)
    : context_(step_context),
      begin_header_(begin_header),
      begin_headers_(std::move(begin_headers)) {
  context_.planner.arrivals().begin_step(plan());
  context_.record.backward_start = now();
  hold_ = begin_header_.hold = std::max(begin_header.hold, context_.reduction->begin(*this));
  if (!begin_headers_.empty()) {
    run();
  } else if (comm().is_connected() && hold_ < Hold::kTentative) {
    post_begin();
  }
}

Step::~Step() {
  for (const Param& param : params()) param.snapshot.reset();
  context_.reduction->end(*this);
  if (has_shared_buckets_ && comm().is_connected()) comm().progress().set_buckets({});
}

bool Step::wants_snapshots() const {
  return is_watched_ && begin_header_.weight != 0 && !begin_header_.has(Header::kWhole);
}

void Step::post_begin() {
  comm().post_header(begin_header_);
  phase_ = Phase::kPosted;
}

void Step::collect_begin(Waiter& waiter) {
  const InExchange activity(comm().progress());
  begin_headers_ = comm().collect_headers(waiter);
  if (!has_withdrawals(begin_headers_)) {
    phase_ = Phase::kMismatched;
    if (context_.agreement.holds(begin_headers_)) run();
  } else if (begin_header_.has(Header::kTentative)) {
    phase_ = Phase::kWithdrawn;
  } else {
    post_begin();
  }
}

void Step::run() {
  averager_.emplace(comm(), weights_of(begin_headers_), context_.options.wire_dtype);
  Hold hold = std::ranges::max(begin_headers_, {}, &Header::hold).hold;
  hold = std::max(hold, context_.order_guard.agree(begin_headers_));
  if (!all_equal(begin_headers_, &Header::collectives)) hold = std::max(hold, Hold::kUnequal);
  if (hold < Hold::kTentative && !context_.reduction->shared_kinds(comm().shared_kinds()).any()) {
    hold = Hold::kNone;
  }
  context_.record.hold = hold_ = context_.reduction->agree(*this, hold);
  for (const auto& observer : context_.observers) observer->on_agreed(*this);
  phase_ = Phase::kRunning;
}

c10::Device Step::device_of(size_t bucket) const {
  return params()[plan().buckets[bucket].members.front()].tensor().device();
}

bool Step::is_shared(size_t bucket) const {
  const DeviceKinds kinds = context_.reduction->shared_kinds(comm().shared_kinds());
  return device_of(bucket).is_cpu() ? kinds.cpu : kinds.accelerator;
}

bool Step::next_may_start() const {
  // A rank that does not count must not make a parameter look used.
  if ((phase_ != Phase::kPosted && phase_ != Phase::kRunning) || begin_header_.weight == 0 ||
      started_ == plan().buckets.size() || !context_.planner.arrivals().is_full(started_)) {
    return false;
  }
  return (hold_ == Hold::kNone || !is_shared(started_)) &&
         started_ < context_.reduction->launch_limit(*this);
}

void Step::wait_for_producers() const {
  for (const c10::Stream stream : producers_.streams()) {
    wait_stream("instep::wait_for_producers", current_stream(stream.device()), stream);
  }
}

void Step::drain(Waiter& waiter) {
  // Results are written on this thread's streams, which for another device are not the engine's.
  wait_for_producers();
  for (const c10::Device device : context_.replica.devices()) {
    if (!device.is_cpu()) producers_.add(current_stream(device));
  }
  const InExchange activity(comm().progress());
  averager().finish(waiter, /*on_host=*/true);
}

void Step::catch_up(Waiter& waiter) {
  StepRecord& record = context_.record;
  const ScopedTimer timer(phase_ == Phase::kPosted ? record.waiting_in_backward
                                                   : record.communication);
  if (phase_ == Phase::kPosted) return collect_begin(waiter);
  const at::NoGradGuard no_grad;
  context_.order_guard.issue([&] {
    drain(waiter);
    return 0;
  });
}

void Step::pump() {
  while (phase_ == Phase::kPosted && next_may_start() && (is_shared(started_) || comm().poll())) {
    const ScopedTimer timer(context_.record.waiting_in_backward);
    collect_begin(comm().watchdog());
  }
  if (phase_ != Phase::kRunning) return;
  const bool starts = next_may_start();
  if (!starts && comm().transports().has_read_all()) return;
  const ScopedTimer timer(context_.record.communication);
  const at::NoGradGuard no_grad;
  if (starts) {
    context_.order_guard.issue([this] {
      wait_for_producers();
      size_t shared = 0;
      for (; next_may_start(); started_full_ = started_) {
        shared += is_shared(started_) ? 1 : 0;
        start_next_bucket();
      }
      averager().poll();
      return shared;
    });
  } else {
    averager().poll();
  }
}

void Step::publish_shared_bucket() {
  LiveProgress& progress = comm().progress();
  const SharedBuckets before = progress.buckets();
  const auto collectives = static_cast<uint32_t>(progress.collectives);
  progress.set_buckets({before.count + 1, collectives, mix(before.order, collectives)});
  has_shared_buckets_ = true;
}

void Step::start_bucket(std::span<const size_t> members) {
  if (!members.empty()) {
    RECORD_USER_SCOPE("instep::bucket");
    context_.record.bucket_starts.push_back(now());
    if (context_.reduction->checks_order() && is_shared(started_)) publish_shared_bucket();
    context_.reduction->launch(*this, members);
  }
  ++started_;
}

std::vector<uint8_t> Step::own_states() {
  const bool counts = share() != 0;
  std::vector<uint8_t> states(params().size());
  for (size_t i = 0; i < params().size(); ++i) {
    if (!params()[i].is_planned()) continue;
    if (params()[i].is_dirty) {
      states[i] |= kDirty;
    } else {
      context_.record.unused.push_back(i);
    }
    // A full bucket's gradients were dense, though its reduction may have freed them since.
    if (plan().bucket_of[i] < started_full_ && !without_gradient_.contains(i)) states[i] |= kDense;
    if (const at::Tensor& gradient = params()[i].outgoing(); counts && gradient.defined()) {
      states[i] |= gradient.layout() == at::kStrided ? kDense : kSparse;
    }
  }
  for (const auto& [index, part] : late_grads_) states[index] |= kLateGrad;
  return states;
}

void Step::post_end(size_t owed, bool failed) {
  Header header{.kind = OpKind::kEnd,
                .flags = order_flags_,
                .started = static_cast<uint32_t>(std::max(owed, started_)),
                .buffers = context_.replica.buffer_digest()};
  if (failed) header.flags |= Header::kFailed;
  for (const auto& observer : context_.observers) observer->on_end_header(*this, header);
  end_round_.post(header, own_states());
}

}  // namespace instep
