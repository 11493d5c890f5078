#pragma once

#include "plan/plan.h"
#include "reducer/replica.h"

namespace instep {

// One flat buffer per bucket, for users who ask for them. Each is made on first use.
class FlatBuckets {
 public:
  // With `as_gradients`, the parameters' gradients become views of the buffers, and so follow the
  // parameters' strides. Otherwise each is stored row by row, as GradBucket.gradients() assumes.
  explicit FlatBuckets(bool as_gradients) : as_gradients_(as_gradients) {}

  void replan(const Plan& plan);

  bool are_gradients() const { return as_gradients_; }
  const at::Tensor& buffer(size_t bucket) const { return buffers_[bucket]; }
  const at::Tensor& view(size_t param) const { return views_[param]; }

  // Brings the parameter's gradient (zeros, if it has none) into its view.
  void load(Replica& replica, const Plan& plan, size_t param);
  // Makes the view's values the parameter's gradient.
  void store(Replica& replica, size_t param) const;

 private:
  void allocate(const Replica& replica, const Plan& plan, size_t bucket);

  const bool as_gradients_;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> views_;
};

}  // namespace instep
