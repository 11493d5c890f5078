// The Reducer as it follows a forward and its backward.
#include <ATen/core/grad_mode.h>
#include <pthread.h>

#include "autograd/backward_call.h"
#include "reducer/reducer.h"
#include "reductions/second_order.h"

namespace instep {
namespace {

// Autograd may keep `incoming` itself as the gradient. If that is a view of a tensor that is still
// on its way to other nodes, or that a hook has kept, averaging in place would change it for them.
void unshare(at::Tensor& gradient, const at::Tensor& incoming) {
  if (!gradient.defined() || !incoming.defined() || !gradient.has_storage() ||
      !incoming.has_storage() || !gradient.is_alias_of(incoming)) {
    return;
  }
  // The gradient, the engine's handle on `incoming`, and a base that only `incoming` refers to.
  const size_t harmless = incoming.is_view() && incoming._base().use_count() == 1 ? 3 : 2;
  if (gradient.storage().use_count() > harmless) gradient = gradient.clone();
}

}  // namespace

NodeRange Reducer::begin_call(bool syncs) {
  const Lock lock(mutex_);
  // A step that began in a nested backward is not told if the enclosing node raises. End it now.
  if (step_ && task::id() == task::kNone && deferral_ == Deferral::kNone) {
    on_backward_failure(/*at_once=*/false);
  }
  if (syncs) refuse_if_unfinalized();
  if (syncs) refuse_if_broken();
  if (!step_) {
    refresh();
    drift_.sample(replica_, stats_.steps);
    const Seconds time = now();
    if (record_.start == 0) record_.start = time;
    call_started_ = time;
    order_guard_.begin_call();
    set_activity(Activity::kForward);
    if (comm_) comm_->watchdog().progress().thread = pthread_self();
  }
  return NodeRange::starting_now();
}

void Reducer::end_call(NodeRange started, const Tensors& outputs, bool syncs, bool is_forward) {
  const Lock lock(mutex_);
  synced_context_ = syncs ? DistContext::of_thread() : std::nullopt;
  if (syncs) {
    calls_.add(started.ending_now());
    calls_.mark(outputs, weak_from_this());
    if (is_forward) calls_.arm();
  } else {
    calls_.note_local_call();
  }
  if (step_) return;
  order_guard_.end_call();
  if (call_started_) record_.compute += now() - *std::exchange(call_started_, std::nullopt);
  set_activity(Activity::kOutside);
}

void Reducer::expect_backward(const Tensors& outputs) {
  const Lock lock(mutex_);
  refresh();
  calls_.arm();
  calls_.mark(outputs, weak_from_this());
}

// As in torch, a backward under no_sync() that nothing has armed stays local, whatever its graph.
bool Reducer::graph_syncs() {
  return calls_.is_in_synced_graph() && (calls_.is_armed() || wrapper_->is_syncing());
}

void Reducer::on_output() {
  const Lock lock(mutex_);
  calls_.reached_output();
  if (task::accumulates_everywhere()) {
    if (!step_ && graph_syncs()) begin_step(std::nullopt, /*is_tentative=*/false);
  } else if (task::is_distributed()) {
    if (!step_ && synced_context_) begin_step(synced_context_, /*is_tentative=*/false);
  } else if (at::GradMode::is_enabled()) {
    // autograd.grad(create_graph=True) extends this call's graph, as in a gradient penalty. Node
    // numbers tell that only if one thread runs the whole task, so the results are marked too.
    if (const auto call = BackwardCall::current()) call->request_marks(weak_from_this());
    task::then([weak = weak_from_this(), started = NodeRange::starting_now()] {
      if (auto self = weak.lock()) {
        const Lock inner(self->mutex_);
        self->calls_.add(started.ending_now());
      }
    });
  }
}

void Reducer::before_gradient(size_t param, const at::Tensor& incoming) {
  const Lock lock(mutex_);
  const std::optional<DistContext> context = DistContext::of_gradient();
  if (context && !incoming.defined()) return;
  try {
    refuse_if_unfinalized();
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
  if (!step_) {
    const bool is_certain = graph_syncs() || (context && context == synced_context_);
    if (is_certain || (calls_.is_armed() && !context)) {
      begin_step(context, !is_certain && calls_.is_armed_in_doubt());
    }
  }
  if (step_ && context != (dist_scope_ ? std::optional(dist_scope_->context()) : std::nullopt)) {
    log_.raise("context",
               "backwards of two distributed autograd contexts overlap in one wrapper. Finish each "
               "context's forward and backward before starting the next.");
  }
  if (!step_) return;
  look_for_hooks();
  if (incoming.defined()) step_->before_gradient(param);
}

// A hook may read or edit any gradient, or queue a callback that does.
void Reducer::look_for_hooks() {
  if (std::ranges::count(searched_tasks_, task::id()) > 0) return;
  const task::PythonCode found = task::find_python_code();
  // A reentrant checkpoint's graph does not exist yet, so go by its parameters and the last step.
  const bool is_first = searched_tasks_.empty();
  const auto has_hooks = [](const Param& param) {
    return param.grad_hook && param.grad_hook->has_python_hooks();
  };
  if (found.hooks || (is_first && found.functions &&
                      (python_code_.hooks || std::ranges::any_of(replica_.params(), has_hooks)))) {
    step_->use_snapshots();
  }
  if (is_first) python_code_ = {};
  python_code_.hooks |= found.hooks;
  python_code_.functions |= found.functions;
  searched_tasks_.push_back(task::id());
}

void Reducer::after_gradient(size_t param, const at::Tensor& incoming, bool shared_by_wrappers) {
  const Lock lock(mutex_);
  Param& owner = replica_.params()[param];
  if (const std::optional<DistContext> context = DistContext::of_gradient()) {
    if (!incoming.defined()) return;
    context->update(owner.tensor(), [&](at::Tensor& gradient) {
      unshare(gradient, incoming);
      if (owner.dist_grad) owner.grad() = gradient;
    });
    if (!owner.dist_grad) return;
  } else {
    unshare(owner.grad(), incoming);
  }
  if (!incoming.defined() && !owner.grad().defined()) return;
  owner.is_dirty = has_local_gradients_ = true;
  if (!step_) return;
  // torch ends a step after the callbacks that were queued before its last gradient.
  if (python_code_.hooks || python_code_.functions) postpone_end();
  if (!owner.grad().defined() && owner.tensor().requires_grad() && !shared_by_wrappers &&
      !std::exchange(has_warned_of_clearing_, true)) {
    log_.warn(
        "unaveraged",
        cat("a hook cleared the gradient of ", owner.name,
            " before it was averaged. If the hook steps an\noptimizer, each rank trains alone "
            "and the replicas drift apart. Step after backward."),
        {{"names", std::vector{owner.name}}});
  }
  try {
    // Two wrappers must not average one tensor at the same time; at the end they take turns.
    step_->after_gradient(param, /*may_leave=*/!shared_by_wrappers);
  } catch (const Error&) {
    const std::exception_ptr error = std::current_exception();
    set_fatal_error(error, "met an error");
    throw_through_engine(error);
  }
}

void Reducer::begin_step(const std::optional<DistContext>& context, bool is_tentative) {
  if (task::id() == finalized_task_) return;
  try {
    if (replica_.may_thaw()) refresh();
    const auto may_train = [](const Param& param) {
      return param.tensor().requires_grad() || param.is_trainable_somewhere;
    };
    if (std::ranges::none_of(replica_.params(), may_train)) return;
    refuse_if_broken();
    if (step_callbacks_) wrapper_->before_step();
    if (context) dist_scope_.emplace(replica_, *context, gradients_as_views_);
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
  open_step(at::GradMode::is_enabled(), is_tentative);
  if (is_manual_) step_->use_snapshots();
  call_at_end(shared_from_this());
}

void Reducer::open_step(bool creates_graph, bool is_tentative) {
  creates_graph_ = creates_graph;
  // A second-order backward has an exchange of its own to make first.
  const bool holds = creates_graph_ || second_order_token_.use_count() > 1;

  Header begin_header = header_for(OpKind::kBegin);
  begin_header.hold = order_guard_.begin_step();
  if (reduction_->takes_whole_buckets() && task::may_reenter()) {
    begin_header.hold = std::max(begin_header.hold, Hold::kReentrant);
  }
  if (is_tentative) {
    begin_header.hold = Hold::kTentative;
    begin_header.flags |= Header::kTentative;
  }
  if (holds) begin_header.hold = Hold::kSecondOrder;
  if (creates_graph_) begin_header.flags |= Header::kWhole;
  if (dist_scope_) begin_header.flags |= Header::kWhole | Header::kInContext;
  if (const auto weight = std::exchange(weight_, std::nullopt)) {
    begin_header.weight = *weight;
    begin_header.flags |= Header::kWeighted;
  }
  calls_.disarm();
  searched_tasks_.clear();
  deferral_ = Deferral::kNone;
  set_activity(Activity::kBackward);
  if (comm_) comm_->use_devices(replica_.devices());
  step_.emplace(step_context(), begin_header, holds || is_tentative ? nullptr : comm_.get());
}

void Reducer::on_backward_end() {
  const Lock lock(mutex_);
  if (!step_) return;
  if (!is_manual_ || creates_graph_ || dist_scope_ || step_->is_tentative()) {
    const uint64_t steps = stats_.steps;
    end_step();
    if (is_manual_ && stats_.steps != steps) deferral_ = Deferral::kNothing;
    return;
  }
  step_->end_backward();
  // On a shared backend, issue all buckets now, before the user can issue another collective.
  const bool launches = count_collectives().has_value();
  if (launches) {
    communicate([&](Communicator& comm) {
      step_->open(comm);
      step_->launch();
      comm.transport().read_all(comm.watchdog());
    });
  }
  deferral_ = launches ? Deferral::kFinish : Deferral::kAll;
  set_activity(Activity::kOutside);
}

void Reducer::finalize() {
  const Lock lock(mutex_);
  if (!is_manual_) {
    log_.raise("argument",
               "finalize_backward() needs require_manual_backward_finalization = True.");
  }
  if (deferral_ == Deferral::kNothing) {
    deferral_ = Deferral::kNone;
    return;
  }
  if (!step_) {
    log_.raise("argument",
               "finalize_backward() has nothing to finalize. Call it once after each backward that "
               "synchronises, and not under no_sync().");
  }
  if (deferral_ == Deferral::kNone && !step_->has_all_gradients()) {
    log_.raise(
        "argument",
        "finalize_backward() was called in backward before all gradients were ready. Call it "
        "from a later hook, or after backward returns.");
  }
  finalized_task_ = task::id();
  end_step();
}

void Reducer::end_step() {
  if (dist_scope_) dist_scope_->load_gradients();
  const Tensors own = creates_graph_ ? detach_gradients(replica_) : Tensors();
  bool is_withdrawn = false;
  communicate([&](Communicator& comm) {
    if (deferral_ != Deferral::kFinish) {
      is_withdrawn = !step_->open(comm);
      if (is_withdrawn) return forget_step();
      step_->launch();
    }
    step_->finish();
    calls_.disarm();  // a checkpoint may have run the forward again
    if (creates_graph_) {
      const auto average = [weak = weak_from_this(), token = second_order_token_,
                            step = stats_.steps](const std::vector<size_t>& params,
                                                 Tensors& derivatives) {
        const auto self = weak.lock();
        if (!self) throw Error("the wrapper that averaged these gradients no longer exists.");
        self->average_derivatives(params, derivatives, step);
      };
      calls_.mark(
          attach_gradients(replica_, step_->states(), own, step_->share() * comm.size(), average),
          weak_from_this());
    }
    finish_step();
  });
  if (step_callbacks_ && !is_withdrawn) wrapper_->after_step();
}

void Reducer::finish_step() {
  step_.reset();
  deferral_ = Deferral::kNone;
  has_local_gradients_ = false;
  if (has_lazy_buckets_) reduction_->release_buffers();
  if (dist_scope_) dist_scope_->store_gradients();
  dist_scope_.reset();
  if (planner_.rebuild_if_due(*comm_, replica_, reduction_->takes_whole_buckets())) {
    reduction_->replan(planner_.plan());
  }
  StepRecord record = std::exchange(record_, {});
  record.end = now();
  if (record.start == 0) record.start = record.backward_start;
  record.compute += record.backward_end - record.backward_start - record.communication;
  record.communication += record.end - record.backward_end - record.waiting + record.buffer_time;
  stats_.add(record);
  comm_->watchdog().progress().steps = stats_.steps;
  if (log_.wants_steps()) log_.record(describe_step(stats_.steps, record));
  report_hold(record.hold);
}

void Reducer::report_hold(Hold hold) {
  if (!reported_holds_.insert(hold).second) return;
  const auto& devices = replica_.devices();
  const auto device = std::ranges::find_if_not(devices, &c10::Device::is_cpu);
  log_.record(describe_hold(
      hold, device == devices.end() ? "" : comm_->users_group().backend_name(*device)));
}

void Reducer::forget_step() {
  if (step_) calls_.disarm();
  step_.reset();
  deferral_ = Deferral::kNone;
  dist_scope_.reset();
  record_ = {};
}

void Reducer::on_backward_failure(bool at_once) noexcept {
  const Lock lock(mutex_);
  if (!step_ || deferral_ != Deferral::kNone) return;
  try {
    if (at_once) throw Error("a backward was interrupted.");
    communicate([&](Communicator& comm) {
      comm.watchdog().set_fail_fast(true);
      step_->fail(comm);
      comm.watchdog().set_fail_fast(false);
    });
  } catch (const MismatchError&) {
    comm_->watchdog().set_fail_fast(false);
  } catch (...) {
    // The user is about to get backward's own exception, so keep this error for the next step.
    set_fatal_error(std::current_exception(), "was interrupted");
  }
  forget_step();
}

void Reducer::average_derivatives(const std::vector<size_t>& params, Tensors& derivatives,
                                  uint64_t step) {
  const Lock lock(mutex_);
  const at::NoGradGuard no_grad;
  try {
    communicate([&](Communicator& comm) {
      Header header = header_for(OpKind::kSecondOrder);
      header.detail = step;
      agreement_.meet(comm, header);
      GradientAverager averager(comm, Weights::normalized(std::vector<double>(comm.size(), 1)), {},
                                {});
      for (size_t i = 0; i < params.size(); ++i) {
        averager.add(derivatives[i], replica_.params().at(params[i]), params[i]);
      }
      averager.start();
      averager.finish();
    });
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
}

}  // namespace instep
