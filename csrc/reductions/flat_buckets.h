#pragma once

#include "reducer/step.h"

namespace instep {

// One flat buffer per bucket, for users who ask for them. Each is made on first use.
class FlatBuckets {
 public:
  // With `as_gradients`, the parameters' gradients become views of the buffers, and so follow the
  // parameters' strides. Otherwise each is stored row by row, as GradBucket.gradients() assumes.
  explicit FlatBuckets(bool as_gradients) : as_gradients_(as_gradients) {}

  void replan(const Plan& plan);
  // Frees the buffers, if the options ask for that.
  void end(const Step& step);

  bool are_gradients() const { return as_gradients_; }
  const at::Tensor& buffer(size_t bucket) const { return buffers_[bucket]; }

  // Brings the parameter's gradient (zeros, if it has none), or its snapshot, into its view.
  void load(const Step& step, size_t param);
  // Whether the gradient lies outside the bucket, laid out as its view is, so that copying its
  // memory would load it.
  bool may_load_later(const Step& step, size_t param);
  // Makes the view's values the parameter's gradient.
  void store(const Step& step, size_t param) const;

 private:
  void release();
  void require_view(const Step& step, size_t param);
  void allocate(const Step& step, size_t bucket);
  at::Tensor make_view(const at::Tensor& param, size_t bucket, int64_t offset) const;

  const bool as_gradients_;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> views_;
  std::vector<int64_t> offsets_;
};

}  // namespace instep
