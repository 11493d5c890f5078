#include "reducer/reducer.h"

#include <ATen/core/grad_mode.h>
#include <pthread.h>

#include <algorithm>

#include "reducer/broadcast.h"
#include "reducer/second_order.h"
#include "watch/breakdown.h"

namespace instep {
namespace {

using Lock = std::scoped_lock<std::recursive_mutex>;

std::atomic<uint64_t> next_serial = 0;

// Autograd may keep `incoming` itself as the gradient. If that is a view of a tensor that is still
// on its way to other nodes, or that a hook has kept, averaging in place would change it for them.
void unshare(at::Tensor& gradient, const at::Tensor& incoming) {
  if (!gradient.defined() || !gradient.has_storage() || !incoming.has_storage() ||
      !gradient.is_alias_of(incoming)) {
    return;
  }
  // The gradient, the engine's handle on `incoming`, and a base that only `incoming` refers to.
  const size_t harmless = incoming.is_view() && incoming._base().use_count() == 1 ? 3 : 2;
  if (gradient.storage().use_count() > harmless) gradient = gradient.clone();
}

}  // namespace

Reducer::Reducer(const ReducerOptions& options, std::shared_ptr<Wrapper> wrapper, Log log)
    : serial_(next_serial++),
      gradients_as_views_(options.gradients_as_views),
      wrapper_(std::move(wrapper)),
      log_(std::move(log)),
      planner_(log_),
      destination_(make_mean_destination(gradients_as_views_)) {
  set_bucket_limits(options.bucket_limits);
}

void Reducer::set_bucket_limits(const std::vector<size_t>& limits) {
  const Lock lock(mutex_);
  planner_.set_limits(limits);
  replica_.set_setting("bucket_cap_mb", list_of({limits.begin(), limits.end()}) + " bytes");
}

bool Reducer::set_params(std::vector<ParamSpec> params) {
  const Lock lock(mutex_);
  if (step_) return false;
  replica_.set_params(std::move(params));
  refresh();
  return true;
}

void Reducer::set_buffers(std::vector<NamedTensor> buffers) {
  const Lock lock(mutex_);
  replica_.set_buffers(std::move(buffers));
}

void Reducer::set_setting(const std::string& name, const std::string& value) {
  const Lock lock(mutex_);
  replica_.set_setting(name, value);
}

void Reducer::set_comm_hook(std::shared_ptr<CommHook> hook) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a communication hook cannot be registered during backward.");
  destination_ = make_hook_destination(std::move(hook), gradients_as_views_);
  destination_->replan(planner_.plan());
}

void Reducer::set_wire_dtype(std::optional<at::ScalarType> dtype) {
  const Lock lock(mutex_);
  wire_dtype_ = dtype;
  replica_.set_setting("reduce_dtype", dtype ? cat(*dtype) : "not set");
}

void Reducer::set_drift_check(bool enabled) {
  const Lock lock(mutex_);
  drift_.set_enabled(enabled);
}

void Reducer::turn_checks_off() {
  const Lock lock(mutex_);
  drift_.set_enabled(false);
  non_finite_.close_for_good();
}

void Reducer::set_collective_counter(std::function<uint64_t()> count) {
  const Lock lock(mutex_);
  interleaving_.set_counter(std::move(count));
}

void Reducer::set_step_callbacks(bool enabled) {
  const Lock lock(mutex_);
  step_callbacks_ = enabled;
}

void Reducer::set_weight(double weight) {
  const Lock lock(mutex_);
  weight_ = weight;
}

Stats Reducer::stats() const {
  const Lock lock(mutex_);
  return stats_;
}

std::vector<std::string> Reducer::unused_names() const {
  const Lock lock(mutex_);
  std::vector<std::string> names;
  for (const size_t index : stats_.unused) {
    if (index < replica_.params().size()) names.push_back(replica_.params()[index].name);
  }
  return names;
}

bool Reducer::has_learnt_plan() const {
  const Lock lock(mutex_);
  return planner_.has_learnt();
}

bool Reducer::is_stepping() const {
  const Lock lock(mutex_);
  return step_.has_value();
}

void Reducer::refresh() {
  if (step_ || !replica_.refresh(weak_from_this())) return;
  planner_.replan(replica_);
  destination_->replan(planner_.plan());
  drift_.replan(replica_);
}

NodeRange Reducer::begin_call(bool syncs) {
  const Lock lock(mutex_);
  // A step that began in a nested backward hears nothing if the node around it raises.
  if (step_ && task::id() == task::kNone) on_backward_failure(/*at_once=*/false);
  if (syncs) refuse_if_broken();
  if (!step_) {
    refresh();
    drift_.sample(replica_, stats_.steps);
    const Seconds time = now();
    if (record_.start == 0) record_.start = time;
    call_started_ = time;
    interleaving_.begin_call();
    set_place(Place::kForward);
    if (channel_) channel_->vigil().station().thread = pthread_self();
  }
  return NodeRange::starting_now();
}

void Reducer::end_call(NodeRange started, const Tensors& outputs, bool syncs) {
  const Lock lock(mutex_);
  if (syncs) {
    calls_.add(started.ending_now());
    calls_.mark(outputs, weak_from_this());
  } else {
    calls_.forget_expectations();
  }
  if (step_) return;
  interleaving_.end_call();
  if (call_started_) record_.compute += now() - *std::exchange(call_started_, std::nullopt);
  set_place(Place::kOutside);
}

void Reducer::expect_backward(const Tensors& outputs) {
  const Lock lock(mutex_);
  refresh();
  calls_.expect_backward();
  calls_.mark(outputs, weak_from_this());
}

void Reducer::on_output() {
  const Lock lock(mutex_);
  calls_.reached_output();
  if (task::accumulates_everywhere()) {
    if (!step_) begin_step();
  } else if (at::GradMode::is_enabled()) {
    // autograd.grad(create_graph=True) extends this call's graph, as in a gradient penalty.
    task::then([weak = weak_from_this(), started = NodeRange::starting_now()] {
      if (auto self = weak.lock()) {
        const Lock inner(self->mutex_);
        self->calls_.add(started.ending_now());
      }
    });
  }
}

void Reducer::before_gradient(size_t param) {
  const Lock lock(mutex_);
  if (!step_ && calls_.current_task_syncs()) begin_step();
  if (step_) step_->before_gradient(param);
}

void Reducer::after_gradient(size_t param, const at::Tensor& incoming, bool contested) {
  const Lock lock(mutex_);
  Param& owner = replica_.params()[param];
  owner.is_fresh = true;
  unshare(owner.grad(), incoming);
  if (!step_) return;
  try {
    // Two wrappers must not average one tensor at the same time; at the end they take turns.
    step_->after_gradient(param, /*may_leave=*/!contested);
  } catch (const Error&) {
    const std::exception_ptr error = std::current_exception();
    break_down(error, "met an error");
    throw_through_engine(error);
  }
}

void Reducer::begin_step() {
  try {
    if (replica_.may_thaw()) refresh();
    if (planner_.plan().buckets.empty()) return;
    refuse_if_broken();
    if (step_callbacks_) wrapper_->before_step();
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
  creates_graph_ = at::GradMode::is_enabled();
  // A second-order backward has an exchange of its own to make first.
  const bool holds = creates_graph_ || second_order_token_.use_count() > 1;

  Header opening = header_for(Purpose::kBegin);
  // A hook may see a bucket only once, so it waits unless each gradient is known to be complete.
  if (interleaving_.begin_step() || (destination_->takes_whole_buckets() && task::may_reenter())) {
    opening.flags |= Header::kHolds;
  }
  if (const auto weight = std::exchange(weight_, std::nullopt)) {
    opening.weight = *weight;
    opening.flags |= Header::kWeighted;
  }
  calls_.forget_expectations();
  set_place(Place::kBackward);
  step_.emplace(workshop(), opening, holds ? nullptr : channel_.get());
  call_at_end(shared_from_this());
}

void Reducer::on_backward_end() {
  const Lock lock(mutex_);
  if (!step_) return;
  const Tensors own = creates_graph_ ? detach_gradients(replica_) : Tensors();
  communicate([&](Channel& channel) {
    step_->finish(channel);
    if (creates_graph_) {
      const auto average = [weak = weak_from_this(), token = second_order_token_,
                            step = stats_.steps](const std::vector<size_t>& params,
                                                 Tensors& derivatives) {
        const auto self = weak.lock();
        if (!self) throw Error("the wrapper that averaged these gradients no longer exists.");
        self->average_derivatives(params, derivatives, step);
      };
      calls_.mark(attach_gradients(replica_, step_->states(), own, step_->share() * channel.size(),
                                   average),
                  weak_from_this());
    }
    finish_step();
  });
  if (step_callbacks_) wrapper_->after_step();
}

void Reducer::finish_step() {
  step_.reset();
  if (planner_.learn(*channel_, replica_, destination_->takes_whole_buckets())) {
    destination_->replan(planner_.plan());
  }
  StepRecord record = std::exchange(record_, {});
  record.end = now();
  if (record.start == 0) record.start = record.backward_start;
  record.compute += record.backward_end - record.backward_start - record.communication;
  record.communication += record.end - record.backward_end - record.waiting + record.buffer_time;
  stats_.add(record);
  channel_->vigil().station().steps = stats_.steps;
  if (log_.wants_steps()) log_.record(describe_step(stats_.steps, record));
}

void Reducer::forget_step() {
  step_.reset();
  record_ = {};
}

void Reducer::on_backward_failure(bool at_once) noexcept {
  const Lock lock(mutex_);
  if (!step_) return;
  try {
    if (at_once) throw Error("a backward was interrupted.");
    communicate([&](Channel& channel) {
      channel.vigil().set_hurried(true);
      step_->fail(channel);
      channel.vigil().set_hurried(false);
    });
  } catch (const MismatchError&) {
    channel_->vigil().set_hurried(false);
  } catch (...) {
    // The user is about to get backward's own exception. This one is kept for the next step.
    break_down(std::current_exception(), "was interrupted");
  }
  forget_step();
}

void Reducer::average_derivatives(const std::vector<size_t>& params, Tensors& derivatives,
                                  uint64_t step) {
  const Lock lock(mutex_);
  const at::NoGradGuard no_grad;
  try {
    communicate([&](Channel& channel) {
      Header header = header_for(Purpose::kSecondOrder);
      header.detail = step;
      channel.meet(header, replica_);
      Means means(channel, Shares::from_weights(std::vector<double>(channel.size(), 1)), {}, {});
      for (size_t i = 0; i < params.size(); ++i) {
        means.add(derivatives[i], replica_.params().at(params[i]), params[i]);
      }
      means.start();
      means.finish();
    });
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
}

int Reducer::share_state(bool is_candidate) {
  const Lock lock(mutex_);
  refresh();
  int root = 0;
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kShareState);
    header.model = digest(replica_.manifest());  // with the buffers' names
    if (is_candidate) header.flags |= Header::kCandidate;
    const Headers headers = channel.meet(header, replica_);
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (headers[rank].has(Header::kCandidate)) root = rank;
    }
    Tensors tensors = buffers_of(replica_);
    for (const Param& param : replica_.params()) tensors.push_back(param.tensor);
    broadcast(channel, tensors, root);
  });
  return root;
}

void Reducer::share_buffers() {
  const Lock lock(mutex_);
  if (task::id() != task::kNone) return;  // a checkpoint is running the forward again
  const Seconds start = now();
  communicate([&](Channel& channel) {
    const Headers headers = channel.meet(header_for(Purpose::kBuffers), replica_);
    broadcast(channel, buffers_of(replica_), leader_of(headers));
  });
  record_.buffer_time += now() - start;
  if (call_started_) *call_started_ += now() - start;
  interleaving_.begin_call();  // the module's own part of the call starts here
}

void Reducer::audit() {
  const Lock lock(mutex_);
  refresh();
  communicate([&](Channel& channel) {
    channel.meet(header_for(Purpose::kAudit), replica_);
    if (auto drift = find_drift(channel, replica_)) {
      log_.raise<MismatchError>("drift", drift->message, std::move(drift->fields));
    }
  });
}

void Reducer::announce(uint64_t code) {
  const Lock lock(mutex_);
  Header header = header_for(Purpose::kAnnounce);
  header.detail = code;
  communicate([&](Channel& channel) { channel.meet(header, replica_); });
  interleaving_.begin_call();  // Join's own notice is no sign of what backward will do
}

void Reducer::rest() {
  const Lock lock(mutex_);
  communicate([&](Channel& channel) { channel.meet(header_for(Purpose::kRest), replica_); });
}

Followed Reducer::follow(double weight, bool has_joined) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a rank cannot skip or join in the middle of a backward.");
  refresh();
  Followed followed{};
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kFollow);
    header.weight = weight;
    if (has_joined) header.flags |= Header::kJoined;
    const Headers headers = channel.meet(header, replica_);
    const int leader = leader_of(headers);
    followed.purpose = headers[leader].purpose;
    for (const Header& theirs : headers) followed.code |= theirs.detail;
    if (followed.purpose == Purpose::kBuffers) {
      broadcast(channel, buffers_of(replica_), leader);
    } else if (followed.purpose == Purpose::kBegin || followed.purpose == Purpose::kFollow) {
      followed.purpose = Purpose::kBegin;
      weight_.reset();
      calls_.forget_expectations();
      interleaving_.begin_step();
      step_.emplace(workshop(), channel, headers);
      step_->finish(channel);
      finish_step();
    }
  });
  return followed;
}

Workshop Reducer::workshop() {
  return {replica_,    planner_,      *destination_, drift_,
          non_finite_, interleaving_, record_,       wire_dtype_};
}

Header Reducer::header_for(Purpose purpose) const {
  return {.purpose = purpose,
          .model = replica_.model_digest(),
          .buffers = purpose == Purpose::kBegin ? 0 : replica_.buffer_digest()};
}

void Reducer::set_place(Place place) {
  if (channel_ && !breakdown_) channel_->vigil().station().place = place;
}

void Reducer::refuse_if_broken() const {
  if (channel_ && channel_->is_inherited()) {
    log_.raise("fork", "a forked process cannot train through its parent's wrapper.");
  }
  if (breakdown_) refuse_after(*breakdown_, "wrapper", log_);
}

void Reducer::communicate(const std::function<void(Channel&)>& exchange) {
  try {
    refuse_if_broken();
    if (!channel_) channel_ = wrapper_->connect();
  } catch (...) {
    forget_step();
    throw;
  }
  const Place place = channel_->vigil().station().place;
  set_place(Place::kExchange);
  const auto carry_on = [&] {
    forget_step();
    set_place(Place::kOutside);
  };
  try {
    exchange(*channel_);
  } catch (const MismatchError&) {
    carry_on();
    throw;
  } catch (const FailedStepError&) {
    carry_on();
    throw;
  } catch (const Error&) {
    break_down(std::current_exception(), "met an error");
    throw;
  } catch (...) {
    break_down(std::current_exception(), "was interrupted, or its hook raised");
    throw;
  }
  set_place(place == Place::kForward || step_ ? place : Place::kOutside);
}

void Reducer::break_down(const std::exception_ptr& cause, const std::string& how) {
  if (breakdown_) return;
  breakdown_ = breakdown_from(cause, how);
  if (step_) {
    step_->abandon();
  } else if (channel_) {
    channel_->transport().abandon();
  }
  forget_step();
  if (channel_) channel_->vigil().leave(how);
}

}  // namespace instep
