// The Reducer's settings, and the exchanges that the wrapper asks of it outside a backward.
#include "reducer/reducer.h"

#include <ATen/record_function.h>

#include "comm/collectives.h"

namespace instep {
namespace {

std::atomic<uint64_t> next_serial = 0;

bool has_accelerator(const Replica& replica) {
  return !std::ranges::all_of(replica.devices(), &c10::Device::is_cpu);
}

}  // namespace

Reducer::Reducer(std::shared_ptr<Wrapper> wrapper, std::shared_ptr<GradientStore> store, Log log)
    : serial_(next_serial++),
      wrapper_(std::move(wrapper)),
      store_(std::move(store)),
      log_(std::move(log)),
      context_(log_, [this] { replan(); }, [this] { return count_collectives(); }) {}

void Reducer::set_options(ReducerOptions options) {
  const Lock lock(mutex_);
  const std::vector<int64_t> limits(options.bucket_limits.begin(), options.bucket_limits.end());
  context_.replica.set_setting("bucket_cap_mb", list_of(limits) + " bytes");
  context_.replica.set_setting("reduce_dtype", options.wire_dtype ? cat(*options.wire_dtype) : "");
  context_.options = std::move(options);
}

void Reducer::set_communicator(std::shared_ptr<Communicator> comm) {
  const Lock lock(mutex_);
  if (step_) context_.comm->fail(std::make_exception_ptr(Error("")), "changed its process group");
  forget_step();
  context_.comm = std::move(comm);
  context_.buffers.clear();
  context_.replica.set_local_buffers({});
  context_.earlier_means.leave_join();
  // Nothing is known of the new group's backends, or of what its ranks have averaged.
  context_.shared.rebuilds = 0;
  context_.shared.hold = std::max(context_.shared.hold, Hold::kFirstStep);
  for (Param& param : context_.replica.params()) {
    param.is_dirty = param.tensor().requires_grad() && param.grad().defined();
  }
  calls_.disarm();
  weight_.reset();
  context_.stats = {};
}

void Reducer::set_reduction(std::unique_ptr<BucketReduction> reduction) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "the reduction cannot be changed during backward.");
  reduction->attach(context_.replica);
  reduction->replan(context_.planner.plan());
  context_.reduction = std::move(reduction);
}

bool Reducer::set_params(std::vector<ParamSpec> params) {
  const Lock lock(mutex_);
  if (step_) return false;
  context_.replica.set_params(std::move(params));
  refresh();
  return true;
}

uint64_t Reducer::model_digest() {
  const Lock lock(mutex_);
  refresh();
  return context_.replica.model_digest();
}

void Reducer::forbid_tentative_steps() {
  const Lock lock(mutex_);
  calls_.forbid_tentative_steps();
}

void Reducer::set_weight(double weight) {
  const Lock lock(mutex_);
  weight_ = weight;
  calls_.forbid_tentative_steps();
}

bool Reducer::is_stepping() const {
  const Lock lock(mutex_);
  return step_.has_value();
}

void Reducer::refresh() {
  if (!step_ && context_.replica.refresh(weak_from_this())) replan();
}

void Reducer::replan() {
  context_.planner.replan(context_.replica, context_.options.bucket_limits);
  context_.reduction->replan(context_.planner.plan());
  for (const auto& observer : context_.observers) observer->on_replan(context_.replica);
  if (has_accelerator(context_.replica)) wrapper_->on_accelerator();
}

std::optional<CollectiveCounts> Reducer::count_collectives() const {
  const DeviceKinds kinds = context_.reduction->shared_kinds(
      {comm().shared_kinds().cpu, has_accelerator(context_.replica)});
  if (!kinds.any()) return std::nullopt;
  start_counting_collectives();
  return CollectiveCounts{collectives_of_thread(kinds), collectives_in_backward(kinds),
                          comm().collectives_on_group()};
}

Header Reducer::header_for(OpKind kind) const {
  return {.kind = kind,
          .model = context_.agreement.digest(),
          .buffers = kind == OpKind::kBegin ? 0 : context_.replica.buffer_digest()};
}

void Reducer::set_activity(Activity activity) {
  if (comm().is_connected()) comm().progress().activity = activity;
}

void Reducer::refuse_if_unfinalized() const {
  if (!step_ || deferral_ == Deferral::kNone) return;
  log_.raise(
      "argument",
      "the last backward has not been finalized. Under require_manual_backward_finalization, "
      "call finalize_backward() once for each backward that synchronises.");
}

void Reducer::communicate(const std::function<void()>& exchange) {
  const std::shared_ptr<Communicator> held = context_.comm;  // a hook may replace it
  try {
    held->use_devices(context_.replica.devices());
    held->run(exchange);
  } catch (...) {
    forget_step();
    set_activity(Activity::kOutside);
    throw;
  }
  if (!step_ && held->progress().activity == Activity::kBackward) set_activity(Activity::kOutside);
}

// Agreement::meet, for an exchange whose wait is part of the coming step.
Headers Reducer::meet_before_backward(const Header& header) {
  const Seconds start = now();
  Headers headers = context_.agreement.meet(comm(), header);
  count_outside_compute(context_.record.waiting_before_backward, now() - start);
  return headers;
}

void Reducer::count_outside_compute(Seconds& total, Seconds taken) {
  total += taken;
  if (call_started_) *call_started_ += taken;
}

int Reducer::share_state(bool is_candidate, bool is_constructing) {
  const Lock lock(mutex_);
  refresh();
  Header header = header_for(OpKind::kShareState);
  header.model = digest(context_.replica.manifest());  // with the buffers' names
  const auto held = [this] { return context_.replica.tensors(/*with_params=*/true); };
  for (const size_t part : parts_by_device(held())) header.model = mix(header.model, part);
  if (is_candidate) header.flags |= Header::kCandidate;
  if (is_constructing) header.flags |= Header::kConstructing;
  int root = 0;
  communicate([&] {
    const Ranks candidates =
        ranks_with(context_.agreement.meet(comm(), header), Header::kCandidate);
    if (!candidates.empty()) root = static_cast<int>(candidates.back());
    Tensors tensors;
    for (const HeldTensor* one : held()) add_values_of(*one, tensors);
    context_.earlier_means.leave_join();
    context_.buffers.clear();
    broadcast(comm(), tensors, root);
  });
  return root;
}

void Reducer::broadcast_buffers(const Headers& headers) {
  const bool is_due = copies_buffers(headers);
  if (is_due && ranks_with(headers, Header::kSent).size() == headers.size()) {
    context_.buffers.overwrite(context_.replica);
  } else if (is_due) {
    RECORD_USER_SCOPE("instep::broadcast_buffers");
    const Seconds start = now();
    broadcast(comm(), buffers_of(context_.replica), leader_of(headers));
    count_outside_compute(context_.record.buffer_time, now() - start);
  }
  context_.buffers.clear();
}

void Reducer::share_buffers(bool has_evaluated) {
  const Lock lock(mutex_);
  if (step_ && task::id() != task::kNone) return;  // a checkpoint is running the forward again
  refuse_if_unfinalized();
  // Unless all ranks now have one shape, the headers differ, and Agreement sorts the buffers anew.
  if (!has_evaluated && context_.replica.has_resized_local_buffer()) {
    context_.replica.set_local_buffers({});
  }
  Header header = header_for(OpKind::kBuffers);
  if (has_evaluated) header.flags |= Header::kEvaluated;
  if (context_.buffers.are_current(context_.replica)) header.flags |= Header::kSent;
  communicate([&] { broadcast_buffers(meet_before_backward(header)); });
  context_.order_guard.begin_call();  // the module's own part of the call starts here
}

Headers Reducer::exchange(OpKind kind, uint64_t detail, const Body& body) {
  const Lock lock(mutex_);
  refuse_if_unfinalized();
  if (task::id() == task::kNone) refresh();
  Header header = header_for(kind);
  header.detail = detail;
  Headers headers;
  communicate([&] {
    headers = kind == OpKind::kAnnounce ? meet_before_backward(header)
                                        : context_.agreement.meet(comm(), header);
    if (body) body(context_, headers);
  });
  context_.order_guard.begin_call();  // no collective that came before is the module's own
  return headers;
}

Headers Reducer::shadow(double weight, uint16_t flags, bool expects_finalize) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a rank cannot skip or join in the middle of a backward.");
  refresh();
  calls_.forbid_tentative_steps();
  Header header = header_for(OpKind::kShadow);
  header.weight = weight;
  header.flags = flags;
  Headers headers;
  communicate([&] {
    headers = meet_before_backward(header);
    const Header& leader = headers[leader_of(headers)];
    if (leader.kind == OpKind::kBuffers) broadcast_buffers(headers);
    if (leader.kind != OpKind::kBegin && leader.kind != OpKind::kShadow) return;
    if (have_all_joined(headers)) return;
    weight_.reset();
    Header unsent;
    context_.order_guard.begin_step(unsent, /*may_predict=*/false);
    for (const auto& observer : context_.observers) observer->on_shadow(context_.replica, leader);
    step_.emplace(context_, header, headers).open();
    step_->launch();
    finish_step();
    if (context_.options.finalizes_manually && expects_finalize) deferral_ = Deferral::kNothing;
  });
  return headers;
}

}  // namespace instep
