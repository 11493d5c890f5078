#pragma once

#include <mutex>
#include <set>

#include "autograd/synced_calls.h"
#include "reducer/dist_autograd.h"
#include "reducer/step.h"

namespace instep {

// What the reducer needs from the wrapper around it. Calls may come on the engine's threads.
class Wrapper {
 public:
  virtual ~Wrapper() = default;
  // Collective. Called once, when the reducer first has to communicate.
  virtual std::shared_ptr<Communicator> connect() = 0;
  // A parameter has turned up on an accelerator.
  virtual void on_accelerator() = 0;
  // Whether syncing is on now, which it is not inside no_sync().
  virtual bool is_syncing() = 0;
  // Around each step that a backward makes, if `set_step_callbacks` asked for them. A step that
  // fails gets no `after_step`.
  virtual void before_step() = 0;
  virtual void after_step() = 0;
};

// What a shadowing rank found the others doing.
struct Shadowed {
  OpKind kind;
  uint64_t code;  // for an announcement: all announcers' codes, combined with "or"
};

// Keeps one replica in step with its peers: listens to autograd, and runs a Step for each backward
// that synchronises. Create it with std::make_shared.
//
// Thread safe. Members marked collective must be called by all ranks. After a lost peer, an
// interrupt or any other failure that leaves ranks out of step, those members throw at once.
class Reducer final : public BackwardListener, public std::enable_shared_from_this<Reducer> {
 public:
  // Call `set_bucket_limits` before anything else.
  Reducer(bool gradients_as_views, std::shared_ptr<Wrapper> wrapper, Log log);

  // Returns false, and does nothing, while a step is running.
  bool set_params(std::vector<ParamSpec> params);
  void set_buffers(std::vector<HeldTensor> buffers);
  // An option that must be the same on all ranks.
  void set_setting(const std::string& name, const std::string& value);

  // See assign_by_size.
  void set_bucket_limits(const std::vector<size_t>& limits);
  void set_comm_hook(std::shared_ptr<CommHook> hook);
  // One for each parameter. From then on gradients are reduce-scattered. Not during a step.
  void set_shardings(std::vector<Sharding> shardings, size_t backpressure_bytes);
  // Changes when a parameter is added, frozen, cast or moved, or a setting changes.
  uint64_t model_digest();
  void set_wire_dtype(std::optional<at::ScalarType> dtype);
  void set_drift_check(bool enabled);
  // For measuring what the drift and non-finite checks cost. Call it on all ranks or none.
  void turn_checks_off();
  void set_step_callbacks(bool enabled);
  // Whether flat buckets are freed after each step.
  void set_lazy_buckets(bool enabled);
  // Whether a step waits for `finalize` after its backward.
  void set_manual_finalization(bool enabled);
  // This rank's weight in the next step's mean. Finite, and not negative.
  void set_weight(double weight);

  // Around a call on the module that records gradients. `syncs` in `begin_call` only makes a broken
  // reducer refuse early.
  NodeRange begin_call(bool syncs);
  void end_call(NodeRange started, const Tensors& outputs, bool syncs, bool is_forward);
  // Makes the next backward synchronise, whatever call its graph came from.
  void expect_backward(const Tensors& outputs);

  // Collective. Checks that the models match, then copies the parameters and buffers of the highest
  // rank that is a candidate, and returns that rank.
  int share_state(bool is_candidate, bool is_constructing);
  // Collective. Nothing moves if all ranks say that they have evaluated since the last step.
  void share_buffers(bool has_evaluated);
  // See PendingBuffers.
  void take_pending_buffers();
  // Collective. Throws MismatchError unless all ranks' parameters hold the same bits.
  void verify_values(bool with_frozen);
  // Collective. Completes a step under manual finalization, after its backward or in a late hook.
  void finalize();
  // Collective. A step with the gradients as they are, and no backward.
  void reduce_now();
  // Collective. Tell shadowing ranks what comes next; the code is the caller's to define.
  // `announce` returns whether any rank shadows.
  bool announce(uint64_t code);
  void skip_announced_step();
  // Collective. Takes part in the others' next exchange with no gradients of its own. In a step
  // this rank has `weight`, and receives the mean.
  Shadowed shadow(double weight, bool has_joined);

  Stats stats() const;
  std::vector<std::string> unused_names() const;
  // How many steps have ended, and whether a gradient has arrived since that is still local.
  std::pair<uint64_t, bool> averaging_state() const;
  std::vector<size_t> params_where(bool Param::* flag) const;
  bool has_rebuilt_plan() const;
  bool is_stepping() const;

  void on_output() override;
  void before_gradient(size_t param, const at::Tensor& incoming) override;
  void after_gradient(size_t param, const at::Tensor& incoming, bool shared_by_wrappers) override;
  void on_backward_end() override;
  void on_backward_failure(bool at_once) noexcept override;
  uint64_t serial() const override { return serial_; }

 private:
  using Lock = std::scoped_lock<std::recursive_mutex>;

  StepContext step_context();
  Header header_for(OpKind kind) const;
  void set_activity(Activity activity);
  void refresh();
  std::optional<CollectiveCounts> count_collectives() const;
  void report_hold(Hold hold);
  void refuse_if_broken() const;
  void replan();
  void refuse_if_unfinalized() const;
  bool graph_syncs();
  void begin_step(const std::optional<DistContext>& context, bool is_tentative);
  void open_step(bool creates_graph, bool is_tentative);
  void look_for_hooks();
  void end_step();
  void finish_step();
  void forget_step();
  void average_derivatives(const std::vector<size_t>& params, Tensors& derivatives, uint64_t step);
  // Runs `exchange`. If it fails with ranks out of step, its error becomes the fatal error.
  void communicate(const std::function<void(Communicator&)>& exchange);
  void set_fatal_error(const std::exception_ptr& cause, const std::string& how);

  const uint64_t serial_;
  const bool gradients_as_views_;
  const std::shared_ptr<Wrapper> wrapper_;
  const Log log_;

  // Guards all below. Recursive, because hooks, loggers and signal handlers call back in.
  mutable std::recursive_mutex mutex_;
  std::shared_ptr<Communicator> comm_;
  Replica replica_;
  Planner planner_;
  Agreement agreement_{replica_, planner_, [this] { replan(); }};
  std::unique_ptr<BucketReduction> reduction_;
  std::optional<at::ScalarType> wire_dtype_;
  bool step_callbacks_ = false;
  bool has_lazy_buckets_ = false;
  bool is_manual_ = false;
  SyncedCalls calls_;
  // The distributed autograd context of the last call, if that had syncing on. A backward in it
  // synchronises, even if the outputs left by RPC or the graph was made on other threads.
  std::optional<DistContext> synced_context_;
  DriftCheck drift_;
  RateLimit non_finite_limit_;
  CollectiveOrderGuard order_guard_;
  Backpressure backpressure_;
  PendingBuffers pending_buffers_;
  bool has_local_gradients_ = false;
  bool has_warned_of_clearing_ = false;
  Stats stats_;
  std::set<Hold> reported_holds_{Hold::kNone, Hold::kFirstStep};

  // The state of the step to come, or in progress.
  std::optional<double> weight_;
  std::optional<Seconds> call_started_;
  StepRecord record_;
  std::optional<DistAutogradScope> dist_scope_;
  std::optional<Step> step_;
  bool creates_graph_ = false;
  // Under manual finalization, what `finalize` has left to do.
  enum class Deferral : uint8_t { kNone, kAll, kFinish, kNothing } deferral_ = Deferral::kNone;
  int finalized_task_ = task::kNone;  // whose step a hook has finalized
  std::vector<int> searched_tasks_;
  task::PythonCode python_code_;  // found in this step or, before its search, in the last

  // Shared with every live graph that differentiates averaged gradients.
  const std::shared_ptr<const int> second_order_token_ = std::make_shared<const int>();
  // Why the reducer refuses to go on, once it does.
  std::optional<Diagnosis> fatal_error_;
};

}  // namespace instep
