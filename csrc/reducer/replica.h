#pragma once

#include "plan/assign.h"
#include "reducer/autograd.h"
#include "reducer/shard.h"
#include "verify/verify.h"

namespace instep {

struct ParamSpec : NamedTensor {
  bool expects_sparse = false;  // its gradient is usually sparse
  bool is_delayed = false;      // it must not be averaged before backward ends
};

// Empty unless the gradient goes to its owners alone.
struct Sharding {
  std::shared_ptr<Shard> shard;
  at::Tensor stand_in;
};

struct Param : ParamSpec {
  at::Tensor& grad() const { return diverted ? *diverted : tensor.mutable_grad(); }
  at::ScalarType grad_dtype() const;
  // Uninitialised, in the one layout that all ranks use for this parameter's dense gradient.
  at::Tensor new_gradient(at::ScalarType dtype) const;
  // Whether `gradient` is plain memory in that layout.
  bool is_laid_out(const at::Tensor& gradient) const;

  bool is_trainable = false;
  // The gradient may hold something that the other ranks have not had.
  bool is_fresh = false;

  mutable std::optional<at::Tensor> diverted;  // see Diversion
  Sharding sharding;
  std::unique_ptr<Tap> tap;
  uint64_t form = 0;  // changes when the tensor is frozen, cast, moved or reshaped
};

// One rank's copy of the model: the tensors that are kept in step, and their description. Frozen
// parameters are included, so that freezing does not renumber the rest. Not thread safe.
class Replica {
 public:
  void set_params(std::vector<ParamSpec> specs);
  void set_buffers(std::vector<NamedTensor> buffers) { buffers_ = std::move(buffers); }
  void set_setting(const std::string& name, const std::string& value);

  // Catches up with changes to the parameters, tapping each trainable one for `listener`. Returns
  // whether there were any since the last call.
  bool refresh(const std::weak_ptr<BackwardListener>& listener);
  // Whether a graph that exists now could reach a parameter that was frozen at the last refresh.
  bool may_thaw() const { return may_thaw_; }

  std::vector<Param>& params() { return params_; }
  const std::vector<Param>& params() const { return params_; }
  const std::vector<NamedTensor>& buffers() const { return buffers_; }
  std::vector<Item> trainable_items() const;
  // That hold parameters, the CPU among them, as of the last refresh.
  const std::vector<c10::Device>& devices() const { return devices_; }

  Manifest manifest() const;
  // Of the parameters and settings, as of the last refresh.
  uint64_t model_digest() const { return model_digest_; }
  // Of the buffers' shapes now. Cheap enough for every step.
  uint32_t buffer_digest() const;

 private:
  std::vector<Param> params_;
  std::vector<NamedTensor> buffers_;
  std::vector<Setting> settings_;
  std::vector<c10::Device> devices_;
  uint64_t model_digest_ = 0;
  bool is_stale_ = true;
  bool may_thaw_ = false;
};

// Whether the tensor's values lie in its own storage just as they read, with no gaps or overlaps.
bool is_plain_block(const at::Tensor& tensor);

}  // namespace instep
