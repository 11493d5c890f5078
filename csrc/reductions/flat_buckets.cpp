#include "reductions/flat_buckets.h"

#include <ATen/ops/empty.h>

namespace instep {

void FlatBuckets::replan(const Plan& plan) {
  release();
  buffers_.resize(plan.buckets.size());
  views_.resize(plan.bucket_of.size());
  offsets_.resize(views_.size());
}

void FlatBuckets::end(const Step& step) {
  if (step.context().options.has_lazy_buckets) release();
}

void FlatBuckets::release() {
  for (at::Tensor& buffer : buffers_)
    record_stream("instep::free_bucket", std::exchange(buffer, {}));
  std::ranges::fill(views_, at::Tensor());
}

void FlatBuckets::allocate(const Step& step, size_t bucket) {
  const std::vector<size_t>& members = step.plan().buckets[bucket].members;
  int64_t length = 0;
  for (const size_t index : members) {
    offsets_[index] = length;
    length += step.params()[index].tensor().numel();
  }
  const Param& first = step.params()[members.front()];
  buffers_[bucket] =
      at::empty({length}, at::TensorOptions(first.tensor().device()).dtype(first.grad_dtype()));
}

at::Tensor FlatBuckets::make_view(const at::Tensor& param, size_t bucket, int64_t offset) const {
  const at::Tensor piece = buffers_[bucket].narrow(0, offset, param.numel());
  const at::Tensor view = as_gradients_ && is_plain_block(param)
                              ? piece.as_strided(param.sizes(), param.strides())
                              : piece.view(param.sizes());
  // Not a view to autograd, so that optimizers can call detach_() on it.
  return view.variable_data();
}

void FlatBuckets::require_view(const Step& step, size_t param) {
  const size_t bucket = step.plan().bucket_of[param];
  if (!buffers_[bucket].defined()) allocate(step, bucket);
  // `grad.data = ...`, which Module.to() does too, makes a view point outside the bucket.
  if (!views_[param].defined() || !views_[param].has_storage() ||
      !views_[param].is_alias_of(buffers_[bucket])) {
    views_[param] = make_view(step.params()[param].tensor(), bucket, offsets_[param]);
  }
}

bool FlatBuckets::may_load_later(const Step& step, size_t param) {
  require_view(step, param);
  const Param& owner = step.params()[param];
  const at::Tensor& gradient = owner.grad();
  return gradient.defined() && gradient.layout() == at::kStrided && owner.is_laid_out(gradient) &&
         gradient.scalar_type() == owner.grad_dtype() && !gradient.is_alias_of(views_[param]);
}

void FlatBuckets::load(const Step& step, size_t param) {
  require_view(step, param);
  at::Tensor& gradient = step.params()[param].outgoing();
  if (gradient.is_same(views_[param])) return;
  fill_from(views_[param], gradient);
  if (!as_gradients_ || !gradient.defined()) return;
  record_stream("instep::free_copied", std::exchange(gradient, views_[param]));
}

void FlatBuckets::store(const Step& step, size_t param) const {
  const Param& owner = step.params()[param];
  at::Tensor& gradient = owner.outgoing();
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
