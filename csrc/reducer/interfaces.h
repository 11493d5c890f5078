// What the reducer knows of the features around it. All calls come under the reducer's lock.
#pragma once

#include "comm/collective_counts.h"
#include "comm/header.h"
#include "model/replica.h"
#include "plan/plan.h"

namespace instep {

class Step;
struct StepContext;

// How buckets are reduced. In a step, the calls come in this order.
class BucketReduction {
 public:
  virtual ~BucketReduction() = default;

  // It has become the replica's reduction.
  virtual void attach(Replica& replica) { replica.set_shardings({}); }
  virtual void replan(const Plan&) {}
  // The kinds of device on which its collectives could pair with the user's, given those on which
  // the communicator's could.
  virtual DeviceKinds shared_kinds(DeviceKinds communicators) const { return communicators; }

  // Whether its collectives are issued only when a bucket starts, so that EndRound::check_order can
  // tell where they fell among the user's.
  virtual bool checks_order() const { return false; }

  // For this rank's Begin header.
  virtual uint16_t begin_flags() const { return 0; }
  // Returns why this rank wants buckets held, if it does.
  virtual Hold begin(Step&) { return Hold::kNone; }
  // All ranks have begun, and want `hold`. Returns what applies, which all must find alike.
  virtual Hold agree(Step&, Hold hold) { return hold; }
  // A dense gradient has arrived, and its bucket has not started.
  virtual void receive(Step& step, size_t param) = 0;
  // How many of the plan's buckets may start during backward.
  virtual size_t launch_limit(const Step& step) const = 0;
  // Starts these members of the step's next bucket.
  virtual void launch(Step& step, std::span<const size_t> members) = 0;
  // Gives the step's averager a part of a gradient that arrived after its bucket had left.
  virtual void add(Step& step, at::Tensor& gradient, size_t param) = 0;
  // Runs the End round, and sends whatever a peer may need before it can take part.
  virtual void close(Step& step, bool failed) = 0;
  // Leaves the results of all started buckets in the gradients, once the averager has finished.
  virtual void finish(Step& step) = 0;
  // After a fatal error: whether collectives that it issued itself may yet write to gradients.
  virtual bool has_stray_writes() const { return false; }
  // However the step ends.
  virtual void end(Step&) {}
};

// Acts around steps, whatever their reduction. In a step, the calls come in this order.
class StepObserver {
 public:
  virtual ~StepObserver() = default;

  virtual void on_replan(const Replica&) {}
  // A call on the module begins, outside a step.
  virtual void on_call(const StepContext&) {}
  // It may add flags or a hold to this rank's Begin header.
  virtual void on_begin(Replica&, Header& /*begin*/) {}
  // In its place, on a rank that shadows the step that `leader` began.
  virtual void on_shadow(Replica&, const Header& /*leader*/) {}
  // All ranks have begun. This may come before or after the next.
  virtual void on_agreed(Step&) {}
  virtual void on_backward_end(Replica&) {}
  virtual void on_end_header(Step&, Header& /*end*/) {}
  // These two are collective, and only for a step that succeeds.
  virtual void on_launched(Step&) {}
  virtual void on_averaged(Step&) {}
  // However the step has ended.
  virtual void on_end() {}
};

// Where backwards put gradients. This one knows only `.grad`. For a step whose gradients are
// elsewhere, a subclass sets each Param::stored_grad.
class GradientStore {
 public:
  enum class Backward : uint8_t { kPlain, kStoredLocal, kStoredSynced };

  virtual ~GradientStore() = default;

  // A call on the module has ended.
  virtual void end_call(bool /*syncs*/) {}
  // Whether a backward of another engine, which has reached a call's output, synchronises.
  virtual bool syncs_from_output() const { return false; }
  // The rest are called from a parameter's hooks.
  virtual Backward classify() const { return Backward::kPlain; }
  // Throws unless the gradient belongs to the step in progress.
  virtual void require_same_backward() const {}
  // Lets `change` see and replace the gradient. Returns whether it is the one that `grad` gives.
  virtual bool update(Param& param, const std::function<void(at::Tensor&)>& change) {
    change(param.grad());
    return true;
  }
};

// What the reducer needs from the wrapper around it. Calls may come on the engine's threads.
class Wrapper {
 public:
  virtual ~Wrapper() = default;
  // A parameter has turned up on an accelerator.
  virtual void on_accelerator() = 0;
  // Whether syncing is on now, which it is not inside no_sync().
  virtual bool is_syncing() = 0;
  // Around each step that a backward makes, if the options ask for them. A step that fails gets no
  // `after_step`.
  virtual void before_step() = 0;
  virtual void after_step() = 0;
};

}  // namespace instep
