#pragma once

#include <map>

#include "comm/header.h"
#include "model/replica.h"

namespace instep {

// Under join(), a rank that is out of data counts in a mean with zeros. That is right for the new
// part of a gradient, but would shrink a mean that an earlier backward has left in `.grad`. So
// this class keeps a copy of such a mean, from which the step makes up for the zeros. It keeps
// none of a gradient that the user has cleared or edited. Not thread safe.
class EarlierMeans {
 public:
  // At each announcement.
  void in_join(bool has_any_joined) { phase_ = has_any_joined ? Phase::kShadowed : Phase::kActive; }
  void leave_join() { *this = {}; }

  // Before autograd adds to the gradient.
  void keep_mean(const Param& param);
  // After it has, in a backward that does not synchronise.
  void after_local_gradient(const Param& param);

  void begin_step(const std::vector<Param>& params);
  // What this rank must add to its gradients, by parameter.
  std::map<size_t, at::Tensor> take_additions(const std::vector<Param>& params,
                                              const Headers& begin_headers);
  void end_step(const std::vector<Param>& params);

 private:
  enum class Phase : uint8_t { kOutside, kActive, kShadowed };

  // A gradient as autograd or a step last left it.
  struct Entry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient;
    int64_t version;
    at::Tensor mean;  // the copy, once autograd is about to add to it
  };

  Phase phase_ = Phase::kOutside;
  std::map<const at::Tensor*, Entry> entries_;  // by the parameter's handle
};

}  // namespace instep
