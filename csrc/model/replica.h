#pragma once

#include "autograd/engine.h"
#include "model/grad_shard.h"
#include "model/manifest.h"
#include "plan/assign.h"

namespace instep {

// A parameter or a buffer.
struct HeldTensor {
  const at::Tensor& tensor() const { return *handle; }

  std::string name;
  // The user's own handle, and not another reference, which would stop torch.utils.swap_tensors.
  std::shared_ptr<const at::Tensor> handle;
  // Of a tensor subclass: the plain tensors that hold its values.
  Tensors inner;
};

TensorEntry describe(const std::string& name, const at::Tensor& tensor);

// Appends the plain tensors that hold its values.
void add_values_of(const HeldTensor& held, Tensors& tensors);

// For each tensor, the number of its device in the order in which the devices first appear.
std::vector<size_t> parts_by_device(const std::vector<const HeldTensor*>& tensors);

struct ParamSpec : HeldTensor {
  bool expects_sparse = false;  // its gradient is usually sparse
  bool is_delayed = false;      // it must not be averaged before backward ends
};

// Empty unless the gradient is reduce-scattered.
struct Sharding {
  std::shared_ptr<GradShard> shard;
  at::Tensor placeholder;
};

struct Param : ParamSpec {
  at::Tensor& grad() const { return stored_grad ? *stored_grad : tensor().mutable_grad(); }
  // What this rank contributes to the mean, and where the result arrives.
  at::Tensor& outgoing() const { return snapshot.defined() ? snapshot : grad(); }
  void take_snapshot() const;
  // Makes the snapshot's values, if there is one, the gradient's.
  void put_back_snapshot() const;
  at::ScalarType grad_dtype() const;
  // Uninitialised, in the one layout that all ranks use for this parameter's dense gradient.
  at::Tensor new_gradient(at::ScalarType dtype) const;
  // Whether `gradient` is plain memory in that layout.
  bool is_laid_out(const at::Tensor& gradient) const;

  // Whether the parameter is in the plan. On a rank that has frozen it, it then counts as unused.
  bool is_planned() const { return is_trainable || is_trainable_somewhere; }
  // On this rank it requires grad, or was frozen with a gradient that has yet to be averaged.
  bool is_trainable = false;
  // Whether any rank trained it, when the ranks last found that they differ in what they train.
  bool is_trainable_somewhere = false;
  // The gradient may hold local contributions that have not been averaged.
  bool is_dirty = false;
  // Whether any rank had a gradient for it in the last step.
  bool was_used = false;

  // A copy of the gradient, averaged in its place while the user's hooks may look at `.grad`.
  mutable at::Tensor snapshot;
  mutable std::optional<at::Tensor> stored_grad;  // stands for `.grad`: see GradientStore
  Sharding sharding;
  std::unique_ptr<GradHook> grad_hook;
  uint64_t form = 0;  // a hash of its device and, while it is planned, of its dtype and shape
};

// One rank's copy of the model: the tensors that are kept in step, and their description. Frozen
// parameters are included, so that freezing does not renumber the rest. Not thread safe.
class Replica {
 public:
  void set_params(std::vector<ParamSpec> specs);
  void set_buffers(std::vector<HeldTensor> buffers);
  // From now on each rank keeps its own of these, and of no others. Nothing below lists them.
  void set_local_buffers(std::set<std::string> names);
  // Whether one of them has changed its shape since, and so may have the other ranks' again.
  bool has_resized_local_buffer() const { return local_shapes() != local_shapes_; }
  const std::set<std::string>& local_buffers() const { return local_buffers_; }
  // An empty value removes it.
  void set_setting(const std::string& name, const std::string& value);
  // The planned parameters whose gradient may overlap another's in memory.
  std::vector<size_t> overlapping_gradients() const;
  // Parameters beyond the list's end are not sharded.
  void set_shardings(std::vector<Sharding> shardings);

  // Notices changes to the parameters, and hooks each trainable one for `listener`. Returns whether
  // there were any since the last call.
  bool refresh(const std::weak_ptr<BackwardListener>& listener);
  // Whether a graph that exists now could reach a parameter that was frozen at the last refresh.
  bool may_thaw() const { return may_thaw_; }
  // Plans for these parameters too, because some rank trains them.
  void set_trainable_somewhere(const std::vector<bool>& by_param);

  std::vector<Param>& params() { return params_; }
  const std::vector<Param>& params() const { return params_; }
  const std::vector<HeldTensor>& buffers() const { return buffers_; }
  // The buffers, and then the parameters if they are wanted.
  std::vector<const HeldTensor*> tensors(bool with_params) const;
  std::vector<Item> planned_items() const;
  // The devices that hold parameters, the CPU included, as of the last refresh.
  const std::vector<c10::Device>& devices() const { return devices_; }

  Manifest manifest() const;
  // A digest of the planned parameters and the settings, as of the last refresh.
  uint64_t model_digest() const { return model_digest_; }
  // A digest of the buffers' shapes and their split between devices. Cheap enough for every step.
  uint32_t buffer_digest() const;

 private:
  void describe_anew();
  void list_shared_buffers();
  uint64_t local_shapes() const;

  std::vector<Param> params_;
  std::vector<HeldTensor> all_buffers_;
  std::set<std::string> local_buffers_;
  uint64_t local_shapes_ = 0;
  std::vector<HeldTensor> buffers_;  // the others
  std::vector<Setting> settings_;
  std::vector<c10::Device> devices_;
  uint64_t model_digest_ = 0;
  bool is_stale_ = true;
  bool may_thaw_ = false;
};

// Whether the tensor's values lie in its own storage just as they read, with no gaps or overlaps.
bool is_plain_block(const at::Tensor& tensor);

}  // namespace instep
