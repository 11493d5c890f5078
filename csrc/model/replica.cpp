#include "model/replica.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <unordered_map>

#include "base/digest.h"
#include "plan/tensors.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense();
}

// Gives equal results on ranks whose tensors can be exchanged byte for byte.
uint64_t mix_shape(uint64_t state, const at::Tensor& tensor) {
  state = mix(state, static_cast<uint64_t>(tensor.scalar_type()));
  state = mix(state, static_cast<uint64_t>(tensor.device().type()));
  state = mix(state, static_cast<uint64_t>(tensor.layout()));
  const c10::IntArrayRef sizes = tensor.sizes();
  const bool has_strides = tensor.layout() == at::kStrided && tensor.numel() > 0;
  const c10::IntArrayRef strides = has_strides ? tensor.strides() : sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    state = mix(mix(state, sizes[dim]), sizes[dim] == 1 ? 0 : strides[dim]);
  }
  return mix(state, sizes.size());
}

uint64_t form_of(const Param& param) {
  const at::Tensor& tensor = param.tensor();
  const uint64_t place =
      mix(static_cast<uint64_t>(tensor.device().type()), tensor.device().index());
  return param.is_planned() ? mix_shape(mix(place, 1), tensor) : place;
}

TensorEntry describe(const HeldTensor& held) {
  TensorEntry entry = instep::describe(held.name, held.tensor());
  for (const at::Tensor& inner : held.inner) {
    const TensorEntry part = instep::describe("", inner);
    entry.layout += cat(", holding ", part.dtype, " ", list_of(part.sizes));
  }
  return entry;
}

}  // namespace

TensorEntry describe(const std::string& name, const at::Tensor& tensor) {
  const bool is_strided = tensor.layout() == at::kStrided;
  return {.name = name,
          .sizes = tensor.sizes().vec(),
          .strides = is_strided ? tensor.strides().vec() : std::vector<int64_t>{},
          .dtype = std::string(c10::getDtypeNames(tensor.scalar_type()).first),
          .device_type = c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true),
          .layout = is_strided ? "Strided" : cat(tensor.layout()),
          .requires_grad = tensor.requires_grad()};
}

void add_values_of(const HeldTensor& held, Tensors& tensors) {
  if (held.inner.empty()) return tensors.push_back(held.tensor());
  tensors.insert(tensors.end(), held.inner.begin(), held.inner.end());
}

std::vector<size_t> parts_by_device(const std::vector<const HeldTensor*>& tensors) {
  std::vector<c10::Device> devices;
  std::vector<size_t> parts;
  parts.reserve(tensors.size());
  for (const HeldTensor* held : tensors) {
    const c10::Device device = held->tensor().device();
    parts.push_back(std::ranges::find(devices, device) - devices.begin());
    if (parts.back() == devices.size()) devices.push_back(device);
  }
  return parts;
}

bool is_plain_block(const at::Tensor& tensor) {
  return is_dense(tensor) && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python);
}

void Param::take_snapshot() const {
  if (!snapshot.defined()) snapshot = new_gradient(grad_dtype());
  snapshot.copy_(grad());
}

void Param::put_back_snapshot() const {
  if (!snapshot.defined()) return;
  const at::Tensor result = std::exchange(snapshot, {});
  if (!grad().defined() || grad().layout() != at::kStrided) {
    grad() = result;
    return;
  }
  grad().copy_(result);
  record_stream("instep::free_snapshot", result);
}

at::ScalarType Param::grad_dtype() const {
  return tensor().grad_dtype().value_or(tensor().scalar_type());
}

at::Tensor Param::new_gradient(at::ScalarType dtype) const {
  const auto options = at::TensorOptions(tensor().device()).dtype(dtype);
  return is_dense(tensor()) ? at::empty_strided(tensor().sizes(), tensor().strides(), options)
                            : at::empty(tensor().sizes(), options);
}

bool Param::is_laid_out(const at::Tensor& gradient) const {
  if (!is_plain_block(gradient) || gradient.sizes() != tensor().sizes()) return false;
  if (!is_dense(tensor()) || tensor().is_contiguous()) return gradient.is_contiguous();
  for (int64_t dim = 0; dim < tensor().dim(); ++dim) {
    if (tensor().size(dim) != 1 && tensor().stride(dim) != gradient.stride(dim)) return false;
  }
  return true;
}

std::vector<size_t> Replica::overlapping_gradients() const {
  struct Extent {
    const void* storage;
    int64_t begin, end;  // in bytes
    size_t param;
  };
  std::vector<Extent> extents;
  for (size_t i = 0; i < params_.size(); ++i) {
    const at::Tensor& gradient = params_[i].grad();
    if (!params_[i].is_planned() || !gradient.defined() || !gradient.has_storage() ||
        gradient.numel() == 0) {
      continue;
    }
    int64_t last = gradient.storage_offset();
    for (int64_t d = 0; d < gradient.dim(); ++d)
      last += (gradient.size(d) - 1) * gradient.stride(d);
    const int64_t width = gradient.element_size();
    extents.push_back({gradient.storage().unsafeGetStorageImpl(), gradient.storage_offset() * width,
                       (last + 1) * width, i});
  }
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::pair(e.storage, e.begin); });
  std::vector<size_t> found;
  for (auto first = extents.begin(), next = first; first != extents.end(); first = next) {
    int64_t end = first->end;
    for (++next; next != extents.end() && next->storage == first->storage && next->begin < end;
         ++next) {
      end = std::max(end, next->end);
    }
    if (next - first > 1)
      std::transform(first, next, std::back_inserter(found), std::mem_fn(&Extent::param));
  }
  return found;
}

void Replica::set_params(std::vector<ParamSpec> specs) {
  std::unordered_map<const at::Tensor*, Param*> known;
  for (Param& param : params_) known[param.handle.get()] = &param;
  std::vector<Param> params(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto kept = known.find(specs[i].handle.get());
    if (kept != known.end()) params[i] = std::move(*kept->second);
    static_cast<ParamSpec&>(params[i]) = std::move(specs[i]);
    if (kept == known.end()) {
      params[i].is_dirty = params[i].tensor().requires_grad() && params[i].grad().defined();
    } else if (params[i].grad_hook) {
      params[i].grad_hook->renumber(i);
    }
  }
  params_ = std::move(params);
  is_stale_ = true;
}

void Replica::set_buffers(std::vector<HeldTensor> buffers) {
  all_buffers_ = std::move(buffers);
  list_shared_buffers();
}

void Replica::set_local_buffers(std::set<std::string> names) {
  local_buffers_ = std::move(names);
  local_shapes_ = local_shapes();
  list_shared_buffers();
}

void Replica::list_shared_buffers() {
  buffers_ = all_buffers_;
  std::erase_if(buffers_, [&](const HeldTensor& b) { return local_buffers_.contains(b.name); });
}

uint64_t Replica::local_shapes() const {
  uint64_t state = 0;
  if (local_buffers_.empty()) return state;
  for (const HeldTensor& buffer : all_buffers_) {
    if (local_buffers_.contains(buffer.name)) state = mix_shape(state, buffer.tensor());
  }
  return state;
}

void Replica::set_setting(const std::string& name, const std::string& value) {
  const auto known = std::ranges::find(settings_, name, &Setting::name);
  if (value == (known == settings_.end() ? "" : known->value)) return;
  if (known != settings_.end()) settings_.erase(known);
  if (!value.empty()) settings_.push_back({name, value});
  std::ranges::sort(settings_, {}, &Setting::name);
  is_stale_ = true;
}

void Replica::set_shardings(std::vector<Sharding> shardings) {
  shardings.resize(params_.size());
  for (size_t i = 0; i < params_.size(); ++i) params_[i].sharding = std::move(shardings[i]);
  is_stale_ = true;
}

bool Replica::refresh(const std::weak_ptr<BackwardListener>& listener) {
  bool changed = std::exchange(is_stale_, false);
  may_thaw_ = false;
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = params_[i];
    const at::Tensor& tensor = param.tensor();
    param.is_trainable = tensor.requires_grad() || (param.is_dirty && param.grad().defined());
    const uint64_t form = form_of(param);
    changed |= std::exchange(param.form, form) != form;
    if (!tensor.requires_grad()) {
      may_thaw_ |= param.grad_hook != nullptr;
    } else if (!param.grad_hook || !param.grad_hook->is_current(tensor)) {
      param.grad_hook = std::make_unique<GradHook>(tensor, i, listener);
    }
  }
  if (changed) describe_anew();
  return changed;
}

void Replica::set_trainable_somewhere(const std::vector<bool>& by_param) {
  for (size_t i = 0; i < params_.size(); ++i) {
    params_[i].is_trainable_somewhere = by_param[i];
    params_[i].form = form_of(params_[i]);
  }
  describe_anew();
}

void Replica::describe_anew() {
  std::vector<bool> planned;
  devices_.clear();
  for (const Param& param : params_) {
    planned.push_back(param.is_planned());
    const c10::Device device = param.tensor().device();
    if (!device.is_meta() && std::ranges::count(devices_, device) == 0) devices_.push_back(device);
  }
  Manifest model = manifest();
  model.buffers.clear();
  describe_only(model, planned);
  model_digest_ = digest(model);
}

std::vector<const HeldTensor*> Replica::tensors(bool with_params) const {
  std::vector<const HeldTensor*> tensors;
  tensors.reserve(buffers_.size());
  for (const HeldTensor& buffer : buffers_) tensors.push_back(&buffer);
  if (with_params) {
    for (const Param& param : params_) tensors.push_back(&param);
  }
  return tensors;
}

std::vector<Item> Replica::planned_items() const {
  std::vector<Item> items;
  for (size_t i = 0; i < params_.size(); ++i) {
    const Param& param = params_[i];
    if (!param.is_planned()) continue;
    const at::ScalarType dtype = param.grad_dtype();
    items.push_back({i, param.tensor().numel() * c10::elementSize(dtype),
                     bucket_key_of(dtype, param.tensor().device()), param.expects_sparse});
  }
  return items;
}

Manifest Replica::manifest() const {
  Manifest manifest{{}, {}, settings_};
  for (const Param& param : params_) {
    TensorEntry& entry = manifest.params.emplace_back(describe(param));
    entry.requires_grad = param.is_trainable;
    if (param.grad_dtype() != param.tensor().scalar_type()) {
      entry.dtype += cat(" with ", c10::getDtypeNames(param.grad_dtype()).first, " gradients");
    }
    if (param.expects_sparse) entry.layout += " with sparse gradients";
    if (param.sharding.shard) entry.layout += ", trained through sharded_optimizer";
  }
  for (const HeldTensor& buffer : buffers_) {
    // A buffer that was assigned a computed value requires grad, which is no difference that
    // matters.
    manifest.buffers.emplace_back(describe(buffer)).requires_grad = false;
  }
  return manifest;
}

uint32_t Replica::buffer_digest() const {
  uint64_t state = 0;
  for (const HeldTensor& buffer : buffers_) state = mix_shape(state, buffer.tensor());
  for (const size_t part : parts_by_device(tensors(false))) state = mix(state, part);
  return static_cast<uint32_t>(state ^ (state >> 32));
}

}  // namespace instep
