#include "reductions/second_order.h"

#include <ATen/core/grad_mode.h>

namespace instep {
namespace {

// Declares `means` to be the means over ranks of `inputs`. The derivative is the same operation, so
// it can be differentiated again.
void attach_mean(const Tensors& inputs, const Tensors& means, const std::vector<size_t>& params,
                 double scale, const AverageFunction& average) {
  attach_backward(inputs, means, [params, scale, average](const Tensors& upstream) {
    Tensors derivatives;
    for (const at::Tensor& tensor : upstream) {
      derivatives.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
    }
    average(params, derivatives);
    if (at::GradMode::is_enabled()) attach_mean(upstream, derivatives, params, 1, average);
    if (scale != 1) {
      for (at::Tensor& derivative : derivatives) derivative = derivative.mul(scale);
    }
    return derivatives;
  });
}

}  // namespace

Tensors detach_gradients(Replica& replica) {
  Tensors own(replica.params().size());
  for (size_t i = 0; i < own.size(); ++i) {
    at::Tensor& gradient = replica.params()[i].grad();
    if (gradient.defined() && gradient.requires_grad() && replica.params()[i].is_dirty) {
      own[i] = std::exchange(gradient, gradient.detach().clone());
    }
  }
  return own;
}

Tensors attach_gradients(Replica& replica, const States& states, const Tensors& own, double scale,
                         const AverageFunction& average) {
  std::vector<size_t> params;
  Tensors inputs;
  Tensors means;
  for (size_t i = 0; i < own.size(); ++i) {
    if ((states[i] & (kDirty | kDense)) != (kDirty | kDense)) continue;
    at::Tensor& gradient = replica.params()[i].grad();
    // It may be a view of a bucket, which the next step would overwrite under the graph.
    gradient = gradient.detach().clone();
    params.push_back(i);
    inputs.push_back(own[i].defined() && own[i].layout() == at::kStrided ? own[i] : at::Tensor());
    means.push_back(gradient);
  }
  if (!means.empty()) attach_mean(inputs, means, params, scale, average);
  return means;
}

}  // namespace instep
