// The Step while backward runs.
#include "reducer/step.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

namespace instep {
namespace {

// Marks a wait in mid-backward. The PeerMonitor then leaves a diagnosis for that wait to raise, and
// does not log it as well.
class InExchange {
 public:
  explicit InExchange(LiveProgress& progress)
      : progress_(progress), before_(progress.activity.exchange(Activity::kExchange)) {}
  InExchange(const InExchange&) = delete;
  InExchange& operator=(const InExchange&) = delete;
  ~InExchange() { progress_.activity = before_; }

 private:
  LiveProgress& progress_;
  const Activity before_;
};

}  // namespace

Step::Step(StepContext step_context, Header begin_header, Communicator* comm)
    : context_(step_context), begin_header_(begin_header), comm_(comm), hold_(begin_header.hold) {
  context_.planner.arrivals().begin_step(plan());
  context_.backpressure.begin_step();
  context_.reduction.open(context_.replica);
  context_.record.backward_start = now();
  if (comm_ == nullptr) return;
  comm_->post_header(begin_header_);
  phase_ = Phase::kPosted;
}

Step::Step(StepContext step_context, Communicator& comm, Headers begin_headers)
    : Step(step_context, begin_headers[comm.rank()], nullptr) {
  comm_ = &comm;
  begin_headers_ = std::move(begin_headers);
  run();
}

Step::~Step() {
  for (const Param& param : context_.replica.params()) param.snapshot.reset();
  context_.reduction.close(context_.replica, states_);
}

bool Step::has_all_gradients() const {
  return std::ranges::all_of(context_.replica.params(), [](const Param& param) {
    return param.is_dirty || !param.tensor().requires_grad();
  });
}

void Step::take_snapshot(const Param& param) const {
  if (begin_header_.weight == 0) return;
  if (!param.snapshot.defined()) param.snapshot = param.new_gradient(param.grad_dtype());
  param.snapshot.copy_(param.grad());
}

void Step::before_gradient(size_t param) {
  // Until a bucket has started, `param` may be an index from before the last set_params.
  if (started_ > 0 && plan().bucket_of[param] < started_ && !late_grads_.contains(param)) {
    late_grads_[param] = std::exchange(context_.replica.params()[param].grad(), {});
  }
}

void Step::after_gradient(size_t param, bool may_leave) {
  const size_t bucket = plan().bucket_of[param];
  if (bucket == Plan::kNoBucket) return;
  const Param& owner = context_.replica.params()[param];
  const at::Tensor& gradient = owner.grad();
  if (!gradient.defined() || gradient.layout() != at::kStrided) return;
  if (!gradient.is_cpu()) producers_.add(current_stream(gradient.device()));
  if (bucket >= started_ && !gradient.requires_grad()) {
    context_.reduction.receive(context_.replica, plan(), param);
    if (uses_snapshots_ && !begin_header_.has(Header::kWhole)) take_snapshot(owner);
  }
  if (context_.reduction.frees_gradients()) context_.backpressure.add(gradient.nbytes());
  if (!may_leave || owner.is_delayed) return;
  context_.planner.arrivals().arrived(plan(), param);
  pump();
}

void Step::run() {
  const uint64_t step = comm_->watchdog().progress().steps;
  averager_.emplace(*comm_, weights_of(begin_headers_), context_.wire_dtype,
                    context_.non_finite_limit.is_open(step) ? std::optional(step) : std::nullopt);
  if (context_.reduction.frees_gradients() && ranks_with(begin_headers_, Header::kWhole).empty()) {
    averager_->use_reduce_scatter();
  }
  context_.record.hold = hold_ = agreed_hold();
  phase_ = Phase::kRunning;
}

Hold Step::agreed_hold() const {
  Hold hold = std::ranges::max(begin_headers_, {}, &Header::hold).hold;
  if (hold >= Hold::kTentative) return hold;
  const bool is_hooked = context_.reduction.takes_whole_buckets();
  if (!is_hooked && !comm_->shared_kinds().any()) return Hold::kNone;
  if (!all_equal(begin_headers_, &Header::collectives)) hold = std::max(hold, Hold::kUnequal);
  const auto may_block = [this](c10::Device device) {
    return !device.is_cpu() && !comm_->users_group().is_stream_ordered(device);
  };
  return !is_hooked && std::ranges::any_of(context_.replica.devices(), may_block) ? Hold::kBackend
                                                                                  : hold;
}

bool Step::is_shared(size_t bucket) const {
  const size_t first = plan().buckets[bucket].members.front();
  return context_.reduction.takes_whole_buckets() ||
         !comm_->transport().is_private(context_.replica.params()[first].tensor().device());
}

bool Step::is_on_accelerator(size_t bucket) const {
  return !context_.replica.params()[plan().buckets[bucket].members.front()].tensor().is_cpu();
}

bool Step::next_is_full() {
  return started_ < plan().buckets.size() && context_.planner.arrivals().is_full(started_);
}

bool Step::next_may_start() {
  // A rank that does not count must not make a parameter look used.
  if (begin_header_.weight == 0 || !next_is_full()) return false;
  if (hold_ != Hold::kNone && is_shared(started_)) return false;
  return started_ < plan().early_buckets || context_.reduction.takes_whole_buckets() ||
         !(context_.reduction.frees_gradients() || is_shared(started_));
}

void Step::collect_begin_headers(Waiter& waiter) {
  const InExchange activity(comm_->watchdog().progress());
  begin_headers_ = comm_->collect_headers(waiter);
  if (has_withdrawals(begin_headers_)) return comm_->post_header(begin_header_);
  phase_ = Phase::kMismatched;
  if (context_.agreement.holds(begin_headers_)) run();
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
  const InExchange activity(comm_->watchdog().progress());
  averager_->drain(waiter);
}

void Step::make_room() {
  const Seconds start = now();
  const at::NoGradGuard no_grad;
  // A shared CPU backend gets its batches as buffers come free, so its wait must not time out.
  const bool may_time_out = !is_shared(started_) || is_on_accelerator(started_);
  context_.backpressure.drain(comm_->watchdog(), may_time_out, [this](Waiter& waiter) {
    if (phase_ == Phase::kPosted) return collect_begin_headers(waiter);
    context_.order_guard.issue([&] {
      drain(waiter);
      return 0;
    });
  });
  context_.record.communication += now() - start;
}

void Step::pump() {
  const bool has_headers = phase_ == Phase::kPosted || phase_ == Phase::kRunning;
  if (has_headers && context_.backpressure.is_worth_a_wait() && next_may_start()) make_room();
  while (phase_ == Phase::kPosted && next_may_start() && (is_shared(started_) || comm_->poll())) {
    collect_begin_headers(comm_->watchdog());
  }
  if (phase_ != Phase::kRunning || (!next_may_start() && comm_->transport().has_read_all())) return;
  const Seconds start = now();
  const at::NoGradGuard no_grad;
  const auto start_what_may = [this] {
    wait_for_producers();
    size_t shared = 0;
    while (next_may_start()) {
      shared += is_shared(started_) ? 1 : 0;
      start_bucket(plan().buckets[started_].members);
    }
    comm_->transport().poll();
    return shared;
  };
  if (next_may_start()) {
    context_.order_guard.issue(start_what_may);
  } else {
    comm_->transport().poll();
  }
  context_.record.communication += now() - start;
}

void Step::start_bucket(std::span<const size_t> members) {
  if (!members.empty()) {
    RECORD_USER_SCOPE("instep::bucket");
    context_.record.bucket_starts.push_back(now());
    context_.reduction.start(context_.replica, plan(), started_, members, *averager_);
  }
  ++started_;
}

}  // namespace instep
