#include <torch/csrc/distributed/autograd/context/container.h>

#include "observers/observers.h"

namespace instep {
namespace {

namespace dist = torch::distributed::autograd;

// The context that a gradient is being put into. Known only inside a parameter's hooks.
dist::ContextPtr context_of_gradient() {
  return dist::ThreadLocalDistAutogradContext::getContextPtr();
}

// The context that this thread has entered, or is serving a call from.
dist::ContextPtr context_of_thread() {
  if (dist::DistAutogradContainer::currentContextId() < 0) return nullptr;
  try {
    return dist::DistAutogradContainer::getInstance().currentContext();
  } catch (const c10::Error&) {
    return nullptr;  // its owner has released it
  }
}

// Refers to a context, or to none, without keeping it alive.
struct WeakContext {
  WeakContext() = default;
  explicit WeakContext(const dist::ContextPtr& to) : context(to), id(to ? to->contextId() : -1) {}

  std::weak_ptr<dist::DistAutogradContext> context;
  int64_t id = -1;
};

// During a step in a context, the replica's gradients are the context's, and `.grad` is out of
// reach.
class ContextGradients final : public DistAutograd {
 public:
  ContextGradients(bool copies, Log log) : copies_(copies), log_(std::move(log)) {}

  void end_call(bool syncs) override {
    synced_ = WeakContext(syncs ? context_of_thread() : nullptr);
  }
  bool syncs_from_output() const override { return synced_.id >= 0; }

  Backward classify() const override {
    const dist::ContextPtr context = context_of_gradient();
    if (!context) return Backward::kPlain;
    return context->contextId() == synced_.id ? Backward::kStoredSynced : Backward::kStoredLocal;
  }

  void require_same_backward() const override {
    if (WeakContext(context_of_gradient()).id == entered_.id) return;
    log_.raise("context",
               "backwards of two distributed autograd contexts overlap in one wrapper. Finish each "
               "context's forward and backward before starting the next.");
  }

  bool update(Param& param, const std::function<void(at::Tensor&)>& change) override {
    const dist::ContextPtr context = context_of_gradient();
    if (!context) return GradientStore::update(param, change);
    context->runGradCallbackForVariable(param.tensor(), [&](at::Tensor& gradient) {
      change(gradient);
      if (param.stored_grad) param.grad() = gradient;
      return true;
    });
    return param.stored_grad.has_value();
  }

  void on_begin(Replica& replica, Header& begin) override {
    WeakContext context(context_of_gradient());
    if (context.id < 0 && task::is_distributed()) context = synced_;
    if (context.id < 0) return;
    enter(replica, context);
    begin.flags |= Header::kWhole | Header::kInContext;
  }

  void on_shadow(Replica& replica, const Header& leader) override {
    const WeakContext context(leader.has(Header::kInContext) ? context_of_thread() : nullptr);
    if (context.id >= 0) enter(replica, context);
    on_backward_end(replica);
  }

  // Fetches what earlier backwards left in the context. No other thread adds to it any more.
  void on_backward_end(Replica& replica) override {
    if (!gradients_) return;
    for (Param& param : replica.params()) {
      const auto entry = gradients_->find(param.tensor());
      if (param.grad().defined() || entry == gradients_->end()) continue;
      param.grad() = entry->value();
      param.is_dirty = true;
    }
  }

  void on_averaged(Step& step) override {
    if (!gradients_) return;
    const dist::ContextPtr context = entered_.context.lock();
    for (const Param& param : step.params()) {
      const at::Tensor& gradient = param.grad();
      if (!gradient.defined()) {
        std::ignore = gradients_->erase(param.tensor());
        continue;
      }
      gradients_->insert_or_assign(param.tensor(), copies_ ? gradient.clone() : gradient);
      // This makes readers on other streams wait for the current one.
      if (context && !gradient.is_cpu()) {
        context->runGradCallbackForVariable(param.tensor(), [](at::Tensor&) { return true; });
      }
    }
  }

  void on_end() override {
    for (const auto& [param, was_dirty] : std::exchange(were_dirty_, {})) {
      param->stored_grad.reset();
      param->is_dirty = was_dirty;
    }
    gradients_.reset();
    entered_ = {};
  }

 private:
  void enter(Replica& replica, const WeakContext& context) {
    const dist::ContextPtr live = context.context.lock();
    if (!live) throw Error("the distributed autograd context of this backward has been released.");
    entered_ = context;
    gradients_ = live->getGradients();
    for (Param& param : replica.params()) {
      if (copies_ && param.grad().defined()) param.grad() = param.grad().clone();
      param.stored_grad.emplace();
      were_dirty_.emplace_back(&param, std::exchange(param.is_dirty, false));
    }
  }

  const bool copies_;
  const Log log_;
  // The context of the last call, if that had syncing on. A backward in it synchronises, even if
  // the outputs left by RPC or the graph was made on other threads.
  WeakContext synced_;
  // During a step in a context.
  WeakContext entered_;
  std::optional<c10::Dict<at::Tensor, at::Tensor>> gradients_;  // the context's own, shared
  std::vector<std::pair<Param*, bool>> were_dirty_;
};

}  // namespace

std::shared_ptr<DistAutograd> make_dist_autograd(bool copies, Log log) {
  return std::make_shared<ContextGradients>(copies, std::move(log));
}

}  // namespace instep
