#include "reducer/flat_buckets.h"

#include <ATen/ops/empty.h>

#include "reducer/means.h"

namespace instep {

void FlatBuckets::replan(const Plan& plan) {
  buffers_.assign(plan.buckets.size(), {});
  views_.assign(plan.bucket_of.size(), {});
}

void FlatBuckets::allocate(const Replica& replica, const Plan& plan, size_t bucket) {
  const std::vector<size_t>& members = plan.buckets[bucket].members;
  int64_t length = 0;
  for (const size_t index : members) length += replica.params()[index].tensor.numel();
  const Param& first = replica.params()[members.front()];
  buffers_[bucket] =
      at::empty({length}, at::TensorOptions(first.tensor.device()).dtype(first.grad_dtype()));

  int64_t offset = 0;
  for (const size_t index : members) {
    const at::Tensor& tensor = replica.params()[index].tensor;
    const at::Tensor piece = buffers_[bucket].narrow(0, offset, tensor.numel());
    const at::Tensor view = as_gradients_ && is_plain_block(tensor)
                                ? piece.as_strided(tensor.sizes(), tensor.strides())
                                : piece.view(tensor.sizes());
    // Not a view to autograd, so that optimizers can call detach_() on it.
    views_[index] = view.variable_data();
    offset += tensor.numel();
  }
}

void FlatBuckets::load(Replica& replica, const Plan& plan, size_t param) {
  if (!views_[param].defined()) allocate(replica, plan, plan.bucket_of[param]);
  at::Tensor& gradient = replica.params()[param].grad();
  if (gradient.is_same(views_[param])) return;
  fill_from(views_[param], gradient);
  if (as_gradients_ && gradient.defined()) gradient = views_[param];
}

void FlatBuckets::store(Replica& replica, size_t param) const {
  const Param& owner = replica.params()[param];
  at::Tensor& gradient = owner.grad();
  if (as_gradients_) {
    gradient = views_[param];
    return;
  }
  if (!gradient.defined() || gradient.layout() != at::kStrided) {
    gradient = owner.new_gradient(owner.grad_dtype());
  }
  gradient.copy_(views_[param]);
}

}  // namespace instep
