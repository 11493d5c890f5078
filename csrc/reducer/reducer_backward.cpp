// The Reducer as it follows a forward and its backward.
#include <ATen/core/grad_mode.h>
#include <pthread.h>

#include "autograd/backward_call.h"
#include "reducer/reducer.h"

namespace instep {
namespace {

using Backward = GradientStore::Backward;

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
  if (syncs) comm().refuse_if_broken();
  if (!step_) {
    refresh();
    for (const auto& observer : context_.observers) observer->on_call(context_);
    const Seconds time = now();
    if (context_.record.start == 0) context_.record.start = time;
    call_started_ = time;
    context_.order_guard.begin_call();
    set_activity(Activity::kForward);
    if (comm().is_connected()) comm().progress().thread = pthread_self();
  }
  return NodeRange::starting_now();
}

void Reducer::end_call(NodeRange started, const Tensors& outputs, bool syncs, bool is_forward) {
  const Lock lock(mutex_);
  store_->end_call(syncs);
  if (syncs) {
    calls_.add(started.ending_now());
    calls_.mark(outputs, weak_from_this());
    if (is_forward) calls_.arm();
  } else {
    calls_.note_local_call();
  }
  if (step_) return;
  context_.order_guard.end_call();
  if (call_started_) context_.record.compute += now() - *std::exchange(call_started_, std::nullopt);
  set_activity(Activity::kOutside);
}

void Reducer::expect_backward(const Tensors& outputs, bool arms) {
  const Lock lock(mutex_);
  refresh();
  if (arms) calls_.arm();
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
    if (!step_ && graph_syncs()) begin_step(/*is_tentative=*/false);
  } else if (task::is_distributed()) {
    if (!step_ && store_->syncs_from_output()) begin_step(/*is_tentative=*/false);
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
  const Backward backward = store_->classify();
  if (backward != Backward::kPlain && !incoming.defined()) return;
  try {
    refuse_if_unfinalized();
  } catch (...) {
    throw_through_engine(std::current_exception());
  }
  if (!step_) {
    const bool is_certain = graph_syncs() || backward == Backward::kStoredSynced;
    if (is_certain || (calls_.is_armed() && backward == Backward::kPlain)) {
      begin_step(!is_certain && calls_.is_armed_tentatively());
    }
  }
  if (!step_) return context_.earlier_means.keep_mean(context_.replica.params()[param]);
  store_->require_same_backward();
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
  if (found.hooks ||
      (is_first && found.functions &&
       (python_code_.hooks || std::ranges::any_of(context_.replica.params(), has_hooks)))) {
    step_->set_watched();
  }
  if (is_first) python_code_ = {};
  python_code_.hooks |= found.hooks;
  python_code_.functions |= found.functions;
  searched_tasks_.push_back(task::id());
}

void Reducer::after_gradient(size_t param, const at::Tensor& incoming, bool shared_by_wrappers) {
  const Lock lock(mutex_);
  Param& owner = context_.replica.params()[param];
  if (!incoming.defined() && store_->classify() != Backward::kPlain) return;
  if (!store_->update(owner, [&](at::Tensor& gradient) { unshare(gradient, incoming); })) return;
  const bool has_none = !incoming.defined() && !owner.grad().defined();
  if (!has_none) owner.is_dirty = context_.has_local_gradients = true;
  if (!step_) return context_.earlier_means.after_local_gradient(owner);
  // torch ends a step after the callbacks that were queued before its last gradient.
  if (!has_none && (python_code_.hooks || python_code_.functions)) postpone_end();
  try {
    // Two wrappers must not average one tensor at the same time; at the end they take turns.
    step_->after_gradient(param, /*may_leave=*/!shared_by_wrappers);
  } catch (const Error&) {
    const std::exception_ptr error = std::current_exception();
    comm().fail(error);
    forget_step();
    throw_through_engine(error);
  }
}

void Reducer::begin_step(bool is_tentative) {
  if (task::id() == finalized_task_) return;
  try {
    if (context_.replica.may_thaw()) refresh();
    const auto may_train = [](const Param& param) {
      return param.tensor().requires_grad() || param.is_trainable_somewhere;
    };
    if (std::ranges::none_of(context_.replica.params(), may_train)) return;
    comm().refuse_if_broken();
    if (context_.options.has_step_callbacks) wrapper_->before_step();
    open_step(is_tentative);
  } catch (...) {
    for (const auto& observer : context_.observers) observer->on_end();
    throw_through_engine(std::current_exception());
  }
  if (step_ && context_.options.finalizes_manually) step_->set_watched();
  call_at_end(shared_from_this());
}

void Reducer::open_step(bool is_tentative) {
  Header begin = header_for(OpKind::kBegin);
  const bool may_predict = !is_tentative && context_.reduction->checks_order() &&
                           !context_.planner.arrivals().expects_repeats();
  context_.order_guard.begin_step(begin, may_predict);
  begin.flags |= context_.reduction->begin_flags();
  if (is_tentative) {
    begin.hold = Hold::kTentative;
    begin.flags |= Header::kTentative;
  }
  for (const auto& observer : context_.observers) observer->on_begin(context_.replica, begin);
  if (const auto weight = std::exchange(weight_, std::nullopt)) {
    begin.weight = *weight;
    begin.flags |= Header::kWeighted;
  }
  context_.earlier_means.begin_step(context_.replica.params());
  calls_.disarm();
  searched_tasks_.clear();
  deferral_ = Deferral::kNone;
  set_activity(Activity::kBackward);
  comm().use_devices(context_.replica.devices());
  step_.emplace(context_, begin);
}

void Reducer::reduce_now() {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "reduce() cannot be called in the middle of a backward.");
  refresh();
  comm().refuse_if_broken();
  if (context_.options.has_step_callbacks) wrapper_->before_step();
  const at::NoGradGuard no_grad;  // as in a backward without create_graph
  open_step(/*is_tentative=*/false);
  end_step();
}

void Reducer::on_backward_end() {
  const Lock lock(mutex_);
  if (!step_) return;
  const bool is_manual = context_.options.finalizes_manually;
  const Header& begin = step_->begin_header();
  if (!is_manual || begin.has(Header::kWhole) || begin.has(Header::kTentative)) {
    const uint64_t steps = context_.stats.steps;
    end_step();
    if (is_manual && context_.stats.steps != steps) deferral_ = Deferral::kNothing;
    return;
  }
  step_->end_backward();
  // On a shared backend, issue all buckets now, before the user can issue another collective.
  const bool launches = count_collectives().has_value();
  if (launches) {
    communicate([&] {
      step_->open();
      step_->launch();
      comm().transports().read_all(comm().watchdog());
    });
  }
  deferral_ = launches ? Deferral::kFinish : Deferral::kAll;
  set_activity(Activity::kOutside);
}

void Reducer::finalize() {
  const Lock lock(mutex_);
  if (!context_.options.finalizes_manually) {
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
  for (const auto& observer : context_.observers) observer->on_backward_end(context_.replica);
  bool is_withdrawn = false;
  communicate([&] {
    if (deferral_ != Deferral::kFinish) {
      is_withdrawn = !step_->open();
      if (is_withdrawn) return forget_step();
      step_->launch();
    }
    finish_step();
  });
  if (context_.options.has_step_callbacks && !is_withdrawn) wrapper_->after_step();
}

void Reducer::finish_step() {
  step_->finish();
  StepRecord record = std::move(context_.record);
  forget_step();
  context_.has_local_gradients = false;
  if (context_.planner.learn_if_due(comm(), context_.replica, context_.options.rebuilds_once) &&
      context_.planner.replan(context_.replica, context_.options.bucket_limits)) {
    context_.reduction->replan(context_.planner.plan());
  }
  record.finish(context_.stats.last_end);
  context_.stats.add(record);
  comm().progress().steps = context_.stats.steps;
  if (log_.wants_steps()) log_.record(describe_step(context_.stats.steps, record));
  if (!reported_holds_.insert(record.hold).second) return;
  const auto& devices = context_.replica.devices();
  const auto device = std::ranges::find_if_not(devices, &c10::Device::is_cpu);
  log_.record(describe_hold(
      record.hold, device == devices.end() ? "" : comm().users_group().backend_name(*device)));
}

void Reducer::forget_step() {
  if (step_) {
    if (comm().is_broken()) step_->abandon();
    calls_.disarm();  // a checkpoint may have run the forward again
  }
  step_.reset();
  deferral_ = Deferral::kNone;
  for (const auto& observer : context_.observers) observer->on_end();
  context_.record = {};
}

void Reducer::on_backward_failure(bool at_once) noexcept {
  const Lock lock(mutex_);
  if (!step_ || deferral_ != Deferral::kNone) return;
  try {
    if (at_once) throw Error("a backward was interrupted.");
    communicate([&] {
      comm().watchdog().set_fail_fast(true);
      step_->fail();
    });
  } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch): the next step raises it again
  } catch (...) {
    // The user is about to get backward's own exception, so keep this error for the next step.
    comm().fail(std::current_exception(), "was interrupted");
  }
  if (comm().is_connected()) comm().watchdog().set_fail_fast(false);
  forget_step();
  set_activity(Activity::kOutside);
}

}  // namespace instep
