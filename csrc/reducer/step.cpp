// The Step while backward runs.
#include "reducer/step.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

namespace instep {
namespace {

// Marks a wait in mid-backward. The watcher then leaves a verdict for that wait to raise, and does
// not log it as well.
class InExchange {
 public:
  explicit InExchange(Station& station)
      : station_(station), before_(station.place.exchange(Place::kExchange)) {}
  InExchange(const InExchange&) = delete;
  InExchange& operator=(const InExchange&) = delete;
  ~InExchange() { station_.place = before_; }

 private:
  Station& station_;
  const Place before_;
};

}  // namespace

Step::Step(Workshop workshop, Header opening, Channel* channel)
    : shop_(workshop), opening_(opening), channel_(channel), hold_(opening.hold) {
  shop_.planner.arrivals().begin_step(plan());
  shop_.backlog.begin_step();
  shop_.destination.open(shop_.replica);
  shop_.record.backward_start = now();
  if (channel_ == nullptr) return;
  channel_->post_header(opening_);
  phase_ = Phase::kOpening;
}

Step::Step(Workshop workshop, Channel& channel, Headers openings)
    : Step(workshop, openings[channel.rank()], nullptr) {
  channel_ = &channel;
  openings_ = std::move(openings);
  run();
}

Step::~Step() {
  for (const Param& param : shop_.replica.params()) param.snapshot.reset();
  shop_.destination.close(shop_.replica, states_);
}

bool Step::has_all_gradients() const {
  return std::ranges::all_of(shop_.replica.params(), [](const Param& param) {
    return param.is_fresh || !param.tensor().requires_grad();
  });
}

void Step::take_snapshot(const Param& param) const {
  if (opening_.weight == 0) return;
  if (!param.snapshot.defined()) param.snapshot = param.new_gradient(param.grad_dtype());
  param.snapshot.copy_(param.grad());
}

void Step::before_gradient(size_t param) {
  // Until a bucket has started, `param` may be a number from before the wrapper last listed them.
  if (started_ > 0 && plan().bucket_of[param] < started_ && !aside_.contains(param)) {
    aside_[param] = std::exchange(shop_.replica.params()[param].grad(), {});
  }
}

void Step::after_gradient(size_t param, bool may_leave) {
  const size_t bucket = plan().bucket_of[param];
  if (bucket == Plan::kNoBucket) return;
  const Param& owner = shop_.replica.params()[param];
  const at::Tensor& gradient = owner.grad();
  if (!gradient.defined() || gradient.layout() != at::kStrided) return;
  if (!gradient.is_cpu()) producers_.add(current_stream(gradient.device()));
  if (bucket >= started_ && !gradient.requires_grad()) {
    shop_.destination.receive(shop_.replica, plan(), param);
    if (uses_snapshots_ && !opening_.has(Header::kWhole)) take_snapshot(owner);
  }
  if (shop_.destination.frees_gradients()) shop_.backlog.add(gradient.nbytes());
  if (!may_leave || owner.is_delayed) return;
  shop_.planner.arrivals().arrived(plan(), param);
  pump();
}

void Step::run() {
  const uint64_t step = channel_->vigil().station().steps;
  means_.emplace(*channel_, shares_of(openings_), shop_.wire_dtype,
                 shop_.non_finite.is_open(step) ? std::optional(step) : std::nullopt);
  if (shop_.destination.frees_gradients() && ranks_with(openings_, Header::kWhole).empty()) {
    means_->send_to_owners();
  }
  shop_.record.hold = hold_ = agreed_hold();
  phase_ = Phase::kRunning;
}

Hold Step::agreed_hold() const {
  Hold hold = std::ranges::max(openings_, {}, &Header::hold).hold;
  if (hold >= Hold::kTentative) return hold;
  const bool is_hooked = shop_.destination.takes_whole_buckets();
  if (!is_hooked && !channel_->shared_kinds().any()) return Hold::kNone;
  if (!all_equal(openings_, &Header::collectives)) hold = std::max(hold, Hold::kUnequal);
  const auto may_block = [this](c10::Device device) {
    return !device.is_cpu() && !channel_->users_group().is_stream_ordered(device);
  };
  return !is_hooked && std::ranges::any_of(shop_.replica.devices(), may_block) ? Hold::kBackend
                                                                               : hold;
}

bool Step::is_shared(size_t bucket) const {
  const size_t first = plan().buckets[bucket].members.front();
  return shop_.destination.takes_whole_buckets() ||
         !channel_->transport().is_private(shop_.replica.params()[first].tensor().device());
}

bool Step::is_on_accelerator(size_t bucket) const {
  return !shop_.replica.params()[plan().buckets[bucket].members.front()].tensor().is_cpu();
}

bool Step::next_is_full() {
  return started_ < plan().buckets.size() && shop_.planner.arrivals().is_full(started_);
}

bool Step::next_may_start() {
  // A rank that does not count must not make a parameter look used.
  if (opening_.weight == 0 || !next_is_full()) return false;
  if (hold_ != Hold::kNone && is_shared(started_)) return false;
  return started_ < plan().timely || shop_.destination.takes_whole_buckets() ||
         !(shop_.destination.frees_gradients() || is_shared(started_));
}

void Step::hear_openings(Waiter& waiter) {
  const InExchange place(channel_->vigil().station());
  openings_ = channel_->collect_headers(waiter);
  if (has_withdrawals(openings_)) return channel_->post_header(opening_);
  phase_ = Phase::kDisputed;
  if (shop_.agreement.holds(openings_)) run();
}

void Step::wait_for_producers() const {
  for (const c10::Stream stream : producers_.streams()) {
    wait_stream("instep::wait_for_producers", current_stream(stream.device()), stream);
  }
}

void Step::drain(Waiter& waiter) {
  // Results are written on this thread's streams, which for another device are not the engine's.
  wait_for_producers();
  for (const c10::Device device : shop_.replica.devices()) {
    if (!device.is_cpu()) producers_.add(current_stream(device));
  }
  const InExchange place(channel_->vigil().station());
  means_->drain(waiter);
}

void Step::make_room() {
  const Seconds start = now();
  const at::NoGradGuard no_grad;
  // A shared CPU backend is given its loads as buffers come free, and so needs the whole wait.
  const bool may_give_up = !is_shared(started_) || is_on_accelerator(started_);
  shop_.backlog.drain(channel_->vigil(), may_give_up, [this](Waiter& waiter) {
    if (phase_ == Phase::kOpening) return hear_openings(waiter);
    shop_.interleaving.issue([&] {
      drain(waiter);
      return 0;
    });
  });
  shop_.record.communication += now() - start;
}

void Step::pump() {
  const bool has_headers = phase_ == Phase::kOpening || phase_ == Phase::kRunning;
  if (has_headers && shop_.backlog.is_worth_a_wait() && next_may_start()) make_room();
  while (phase_ == Phase::kOpening && next_may_start() &&
         (is_shared(started_) || channel_->poll())) {
    hear_openings(channel_->vigil());
  }
  if (phase_ != Phase::kRunning || (!next_may_start() && channel_->transport().has_read_all()))
    return;
  const Seconds start = now();
  const at::NoGradGuard no_grad;
  const auto start_what_may = [this] {
    wait_for_producers();
    size_t shared = 0;
    while (next_may_start()) {
      shared += is_shared(started_) ? 1 : 0;
      start_bucket(plan().buckets[started_].members);
    }
    channel_->transport().poll();
    return shared;
  };
  if (next_may_start()) {
    shop_.interleaving.issue(start_what_may);
  } else {
    channel_->transport().poll();
  }
  shop_.record.communication += now() - start;
}

void Step::start_bucket(std::span<const size_t> members) {
  if (!members.empty()) {
    RECORD_USER_SCOPE("instep::bucket");
    shop_.record.bucket_starts.push_back(now());
    shop_.destination.start(shop_.replica, plan(), started_, members, *means_);
  }
  ++started_;
}

}  // namespace instep
