#include "reducer/dist_autograd.h"

#include <torch/csrc/distributed/autograd/context/container.h>

#include "base/errors.h"

namespace instep {

namespace dist = torch::distributed::autograd;

DistContext::DistContext(const std::shared_ptr<Native>& native)
    : native_(native), id_(native->contextId()) {}

std::optional<DistContext> DistContext::of_gradient() {
  const auto native = dist::ThreadLocalDistAutogradContext::getContextPtr();
  return native ? std::optional(DistContext(native)) : std::nullopt;
}

std::optional<DistContext> DistContext::of_thread() {
  if (dist::DistAutogradContainer::currentContextId() < 0) return std::nullopt;
  try {
    return DistContext(dist::DistAutogradContainer::getInstance().currentContext());
  } catch (const c10::Error&) {
    return std::nullopt;  // its owner has released it
  }
}

void DistContext::update(const at::Tensor& param,
                         const std::function<void(at::Tensor&)>& change) const {
  if (const auto native = native_.lock()) {
    native->runGradCallbackForVariable(param, [&](at::Tensor& gradient) {
      change(gradient);
      return true;
    });
  }
}

DistAutogradScope::DistAutogradScope(Replica& replica, DistContext context, bool copies)
    : replica_(replica), context_(std::move(context)), copies_(copies) {
  const auto native = context_.native_.lock();
  if (!native) throw Error("the distributed autograd context of this backward has been released.");
  gradients_ = native->getGradients();
  for (Param& param : replica_.params()) {
    if (copies_ && param.grad().defined()) param.grad() = param.grad().clone();
    param.dist_grad.emplace();
    were_dirty_.push_back(std::exchange(param.is_dirty, false));
  }
}

void DistAutogradScope::load_gradients() {
  for (Param& param : replica_.params()) {
    const auto entry = gradients_.find(param.tensor());
    if (param.grad().defined() || entry == gradients_.end()) continue;
    param.grad() = entry->value();
    param.is_dirty = true;
  }
}

void DistAutogradScope::store_gradients() {
  for (const Param& param : replica_.params()) {
    const at::Tensor& gradient = param.grad();
    if (!gradient.defined()) {
      std::ignore = gradients_.erase(param.tensor());
      continue;
    }
    gradients_.insert_or_assign(param.tensor(), copies_ ? gradient.clone() : gradient);
    // This makes readers on other streams wait for the current one.
    if (!gradient.is_cpu()) context_.update(param.tensor(), [](at::Tensor&) {});
  }
}

DistAutogradScope::~DistAutogradScope() {
  for (size_t i = 0; i < were_dirty_.size(); ++i) {
    replica_.params()[i].dist_grad.reset();
    replica_.params()[i].is_dirty = were_dirty_[i];
  }
}

}  // namespace instep
