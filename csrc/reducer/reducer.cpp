// The Reducer's settings, and what it does when communication fails.
#include "reducer/reducer.h"

#include "monitor/fatal_error.h"

namespace instep {
namespace {

std::atomic<uint64_t> next_serial = 0;

bool has_accelerator(const Replica& replica) {
  return !std::ranges::all_of(replica.devices(), &c10::Device::is_cpu);
}

}  // namespace

Reducer::Reducer(bool gradients_as_views, std::shared_ptr<Wrapper> wrapper, Log log)
    : serial_(next_serial++),
      gradients_as_views_(gradients_as_views),
      wrapper_(std::move(wrapper)),
      log_(std::move(log)),
      planner_(log_),
      reduction_(make_all_reduce(gradients_as_views_)),
      order_guard_([this] { return count_collectives(); }) {}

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

void Reducer::set_buffers(std::vector<HeldTensor> buffers) {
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
  reduction_ = make_hook_reduction(std::move(hook), gradients_as_views_);
  reduction_->replan(planner_.plan());
}

void Reducer::set_shardings(std::vector<Sharding> shardings, size_t backpressure_bytes) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "gradients cannot be sharded anew during backward.");
  replica_.set_shardings(std::move(shardings));
  reduction_ = make_reduce_scatter();
  calls_.rule_out_doubt();
  backpressure_.set_allowance(backpressure_bytes);
}

uint64_t Reducer::model_digest() {
  const Lock lock(mutex_);
  refresh();
  return replica_.model_digest();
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
  non_finite_limit_.close_for_good();
}

void Reducer::set_step_callbacks(bool enabled) {
  const Lock lock(mutex_);
  step_callbacks_ = enabled;
}

void Reducer::set_lazy_buckets(bool enabled) {
  const Lock lock(mutex_);
  has_lazy_buckets_ = enabled;
}

void Reducer::set_manual_finalization(bool enabled) {
  const Lock lock(mutex_);
  if (step_) {
    log_.raise("argument",
               "require_manual_backward_finalization can be set only before a forward, or after "
               "finalize_backward().");
  }
  is_manual_ = enabled;
}

void Reducer::set_weight(double weight) {
  const Lock lock(mutex_);
  weight_ = weight;
  calls_.rule_out_doubt();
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

std::pair<uint64_t, bool> Reducer::averaging_state() const {
  const Lock lock(mutex_);
  return {stats_.steps, has_local_gradients_};
}

std::vector<size_t> Reducer::params_where(bool Param::* flag) const {
  const Lock lock(mutex_);
  std::vector<size_t> indices;
  for (size_t i = 0; i < replica_.params().size(); ++i) {
    if (replica_.params()[i].*flag) indices.push_back(i);
  }
  return indices;
}

bool Reducer::has_rebuilt_plan() const {
  const Lock lock(mutex_);
  return planner_.has_rebuilt();
}

bool Reducer::is_stepping() const {
  const Lock lock(mutex_);
  return step_.has_value();
}

void Reducer::refresh() {
  if (!step_ && replica_.refresh(weak_from_this())) replan();
}

void Reducer::replan() {
  planner_.replan(replica_);
  reduction_->replan(planner_.plan());
  drift_.replan(replica_);
  if (has_accelerator(replica_)) wrapper_->on_accelerator();
}

std::optional<CollectiveCounts> Reducer::count_collectives() const {
  DeviceKinds kinds{comm_ && comm_->shared_kinds().cpu, has_accelerator(replica_)};
  // A hook may use any group.
  if (reduction_->takes_whole_buckets()) kinds = {true, true};
  if (!kinds.any()) return std::nullopt;
  start_counting_collectives();
  return CollectiveCounts{collectives_of_thread(kinds), collectives_in_backward(kinds),
                          comm_ ? comm_->collectives_on_group() : 0};
}

StepContext Reducer::step_context() {
  return {replica_,     planner_,      agreement_,       *reduction_, drift_,     non_finite_limit_,
          order_guard_, backpressure_, pending_buffers_, record_,     wire_dtype_};
}

Header Reducer::header_for(OpKind kind) const {
  return {.kind = kind,
          .model = agreement_.digest(),
          .buffers = kind == OpKind::kBegin ? 0 : replica_.buffer_digest()};
}

void Reducer::set_activity(Activity activity) {
  if (comm_ && !fatal_error_) comm_->watchdog().progress().activity = activity;
}

void Reducer::refuse_if_broken() const {
  if (comm_ && comm_->is_inherited()) {
    log_.raise("fork", "a forked process cannot train through its parent's wrapper.");
  }
  if (fatal_error_) refuse_after(*fatal_error_, "wrapper", log_);
}

void Reducer::refuse_if_unfinalized() const {
  if (!step_ || deferral_ == Deferral::kNone) return;
  log_.raise(
      "argument",
      "the last backward has not been finalized. Under require_manual_backward_finalization, "
      "call finalize_backward() once for each backward that synchronises.");
}

void Reducer::communicate(const std::function<void(Communicator&)>& exchange) {
  try {
    refuse_if_broken();
    if (!comm_) comm_ = wrapper_->connect();
    comm_->use_devices(replica_.devices());
  } catch (...) {
    forget_step();
    throw;
  }
  const Activity activity = comm_->watchdog().progress().activity;
  set_activity(Activity::kExchange);
  const auto carry_on = [&] {
    forget_step();
    set_activity(Activity::kOutside);
  };
  try {
    exchange(*comm_);
  } catch (const MismatchError&) {
    carry_on();
    throw;
  } catch (const FailedStepError&) {
    carry_on();
    throw;
  } catch (const Error&) {
    set_fatal_error(std::current_exception(), "met an error");
    throw;
  } catch (...) {
    set_fatal_error(std::current_exception(), "was interrupted, or its hook raised");
    throw;
  }
  set_activity(activity == Activity::kForward || step_ ? activity : Activity::kOutside);
}

void Reducer::set_fatal_error(const std::exception_ptr& cause, const std::string& how) {
  if (fatal_error_) return;
  fatal_error_ = fatal_error_from(cause, how);
  if (step_) {
    step_->abandon();
  } else if (comm_) {
    comm_->transport().abandon();
  }
  forget_step();
  if (comm_) comm_->watchdog().leave(how);
}

}  // namespace instep
