#pragma once

#include <mutex>
#include <set>

#include "autograd/synced_calls.h"
#include "reducer/step_driver.h"

namespace instep {

// Keeps one replica in step with its peers: listens to autograd, and runs a Step for each backward
// that synchronises. Create it with std::make_shared, and give it options, a communicator and a
// reduction before anything else.
//
// Thread safe. Members marked collective must be called by all ranks, and throw at once after the
// communicator's fatal error.
class Reducer final : public BackwardListener, public std::enable_shared_from_this<Reducer> {
 public:
  using Body = std::function<void(StepContext&, const Headers&)>;

  Reducer(std::shared_ptr<Wrapper> wrapper, std::shared_ptr<GradientStore> store, Log log);

  void set_options(ReducerOptions options);
  // A step in progress is given up, and the statistics start afresh. The new members need not have
  // made the same number of steps.
  void set_communicator(std::shared_ptr<Communicator> comm);
  // Not during a step.
  void set_reduction(std::unique_ptr<BucketReduction> reduction);
  // Returns false, and does nothing, while a step is running.
  bool set_params(std::vector<ParamSpec> params);
  // Changes when a parameter is added, frozen, cast or moved, or a setting changes.
  uint64_t model_digest();
  // See SyncedCalls.
  void forbid_tentative_steps();
  // This rank's weight in the next step's mean. Finite, and not negative.
  void set_weight(double weight);

  // Around a call on the module that records gradients. `syncs` in `begin_call` only makes a broken
  // reducer refuse early.
  NodeRange begin_call(bool syncs);
  void end_call(NodeRange started, const Tensors& outputs, bool syncs, bool is_forward);
  // Makes a backward through `outputs` synchronise and, with `arms`, the next one too.
  void expect_backward(const Tensors& outputs, bool arms);

  // Collective. Checks that the models match, then copies the parameters and buffers of the highest
  // rank that is a candidate, and returns that rank.
  int share_state(bool is_candidate, bool is_constructing);
  // Collective. Nothing moves if all ranks say that they have evaluated since the last step.
  void share_buffers(bool has_evaluated);
  // Collective. Completes a step under manual finalization, after its backward or in a late hook.
  void finalize();
  // Collective. A step with the gradients as they are, and no backward.
  void reduce_now();
  // Collective. Opens an exchange that is no step, checks that the models match, and runs `body`.
  Headers exchange(OpKind kind, uint64_t detail, const Body& body = {});
  // Collective. Takes part in the others' next exchange with no gradients of its own. In a step
  // this rank has `weight`, and receives the mean. `flags` are its header's. If all ranks have
  // joined, there is no step.
  Headers shadow(double weight, uint16_t flags, bool expects_finalize);

  // Returns what `use(context)` does, under the lock. For what a step may see at any moment: the
  // observers, the buffers, the settings and the statistics.
  auto with_context(const auto& use) {
    const Lock lock(mutex_);
    return use(context_);
  }
  bool is_stepping() const;

  // For autograd.
  void on_output() override;
  void before_gradient(size_t param, const at::Tensor& incoming) override;
  void after_gradient(size_t param, const at::Tensor& incoming, bool shared_by_wrappers) override;
  void on_backward_end() override;
  void on_backward_failure(bool at_once) noexcept override;
  uint64_t serial() const override { return serial_; }

 private:
  using Lock = std::scoped_lock<std::recursive_mutex>;

  Communicator& comm() const { return *context_.comm; }
  Header header_for(OpKind kind) const;
  void set_activity(Activity activity);
  void refresh();
  void replan();
  std::optional<CollectiveCounts> count_collectives() const;
  void refuse_if_unfinalized() const;
  // Communicator::run, which also ends the step in progress if `exchange` throws.
  void communicate(const std::function<void()>& exchange);
  Headers meet_before_backward(const Header& header);
  void count_outside_compute(Seconds& total, Seconds taken);
  void broadcast_buffers(const Headers& headers);
  bool graph_syncs();
  void begin_step(bool is_tentative);
  void open_step(bool is_tentative);
  void look_for_hooks();
  void end_step();
  void finish_step();
  void forget_step();

  const uint64_t serial_;
  const std::shared_ptr<Wrapper> wrapper_;
  const std::shared_ptr<GradientStore> store_;
  const Log log_;

  // Guards all below. Recursive, because hooks, loggers and signal handlers call back in.
  mutable std::recursive_mutex mutex_;
  StepContext context_;
  SyncedCalls calls_;
  std::set<Hold> reported_holds_{Hold::kNone, Hold::kFirstStep};

  // The state of the step to come, or in progress.
  std::optional<double> weight_;
  std::optional<Seconds> call_started_;
  std::optional<StepDriver> step_;
  // Under manual finalization, what `finalize` has left to do.
  enum class Deferral : uint8_t { kNone, kAll, kFinish, kNothing } deferral_ = Deferral::kNone;
  int finalized_task_ = task::kNone;  // whose step a hook has finalized
  std::vector<int> searched_tasks_;
  task::PythonCode python_code_;  // found in this step or, before its search, in the last
};

}  // namespace instep
