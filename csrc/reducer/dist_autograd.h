// torch.distributed.autograd keeps gradients in a context, and not in `.grad`.
#pragma once

#include <ATen/core/Dict.h>

#include <optional>

#include "model/replica.h"

namespace torch::distributed::autograd {
class DistAutogradContext;
}  // namespace torch::distributed::autograd

namespace instep {

// Refers to a context without keeping it alive.
class DistContext {
 public:
  // The one that a gradient is being put into. Known only inside a parameter's hooks.
  static std::optional<DistContext> of_gradient();
  // The one that this thread has entered, or is serving a call from.
  static std::optional<DistContext> of_thread();

  bool operator==(const DistContext& other) const { return id_ == other.id_; }

  // Lets `change` see and replace the gradient of `param`, which must have one.
  void update(const at::Tensor& param, const std::function<void(at::Tensor&)>& change) const;

 private:
  friend class DistAutogradScope;
  using Native = torch::distributed::autograd::DistAutogradContext;

  explicit DistContext(const std::shared_ptr<Native>& native);

  std::weak_ptr<Native> native_;
  int64_t id_;
};

// While this lives, the replica's gradients are the context's, and `.grad` is out of reach.
class DistAutogradScope {
 public:
  // With `copies`, neither the results nor `.grad` are left as views of a bucket.
  DistAutogradScope(Replica& replica, DistContext context, bool copies);
  DistAutogradScope(const DistAutogradScope&) = delete;
  DistAutogradScope& operator=(const DistAutogradScope&) = delete;
  ~DistAutogradScope();

  const DistContext& context() const { return context_; }
  // These two are for the end of a backward that succeeded, when no other thread adds to the
  // context. One fetches what earlier backwards left there, and the other stores the results.
  void load_gradients();
  void store_gradients();

 private:
  Replica& replica_;
  const DistContext context_;
  const bool copies_;
  c10::Dict<at::Tensor, at::Tensor> gradients_;  // the context's own, shared
  std::vector<bool> were_dirty_;
};

}  // namespace instep
