// What a sharded optimizer's step does for each parameter, which would be too slow in Python.
#include "bindings/python.h"
#include "comm/collectives.h"

namespace instep {
namespace {

// The base of Python's ShardedParam, which holds `param` and `own`.
class ShardedParamBase {
 public:
  // Remembers where the parameter's memory is now.
  void track(py::handle param, py::handle own, const at::Tensor& flat, const RangeTuples& ranges,
             int rank) {
    param_ = &THPVariable_Unpack(param.ptr());
    own_ = own.is_none() ? nullptr : &THPVariable_Unpack(own.ptr());
    flat_.emplace(TensorRef{flat}, ranges_of(ranges));
    rank_ = rank;
    address_ = param_->const_data_ptr();
    sizes_ = param_->sizes().vec();
    strides_ = param_->strides().vec();
  }

  bool has_moved() const {
    return param_->const_data_ptr() != address_ || param_->sizes() != sizes_ ||
           param_->strides() != strides_ || param_->dtype() != flat().tensor.dtype() ||
           param_->device() != flat().tensor.device();
  }
  bool has_gradient() const { return param_->grad().defined(); }
  const Sharded& flat() const { return flat_.value(); }  // NOLINT(*-optional-access)

  // Gives the inner optimizer's parameter this rank's shard of the gradient, until `take_back`.
  // Returns false if that shard has to be computed, and passed to `lend`.
  bool lend_view() {
    if (own_ == nullptr) return true;
    const at::Tensor& gradient = param_->grad();
    if (gradient.defined() && gradient.key_set().has(c10::DispatchKey::Python)) {
      const py::object held = py::getattr(py::cast(gradient), "shard", py::none());
      const auto* shard = py::isinstance<GradShard>(held) ? held.cast<GradShard*>() : nullptr;
      if (shard == nullptr || shard->unreduced.defined()) return false;
      lend(shard->local_shard());
    } else if (own_ != param_ && gradient.defined()) {
      if (!is_plain_block(gradient) || gradient.strides() != strides_) return false;
      const ShardRange& range = *std::ranges::find(flat().ranges, rank_, &ShardRange::owner);
      lend(gradient.as_strided({range.length}, {1}, gradient.storage_offset() + range.start));
    }
    return true;
  }
  void lend(const at::Tensor& gradient) { kept_ = std::exchange(own_->mutable_grad(), gradient); }
  void take_back() {
    if (auto kept = std::exchange(kept_, std::nullopt)) own_->mutable_grad() = std::move(*kept);
  }

 private:
  const at::Tensor* param_ = nullptr;
  const at::Tensor* own_ = nullptr;
  std::optional<Sharded> flat_;
  int rank_ = 0;
  const void* address_ = nullptr;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  std::optional<at::Tensor> kept_;  // `own_`'s gradient, while another is lent
};

using ShardedParams = std::vector<ShardedParamBase*>;

// A function that returns the indices of the parameters for which `method` gives `wanted`.
auto indices_where(auto method, bool wanted) {
  return [=](const ShardedParams& params) {
    std::vector<size_t> indices;
    for (size_t i = 0; i < params.size(); ++i) {
      if (std::invoke(method, *params[i]) == wanted) indices.push_back(i);
    }
    return indices;
  };
}

void all_gather_agreed(Communicator& comm, const ShardedParams& params,
                       const std::vector<std::pair<at::Tensor, RangeTuples>>& others) {
  Shards shards;
  shards.reserve(params.size() + others.size());
  for (const ShardedParamBase* param : params) shards.push_back(param->flat());
  for (const auto& [tensor, ranges] : others)
    shards.emplace_back(TensorRef{tensor}, ranges_of(ranges));
  comm.run([&] {
    comm.require_equal_collectives();
    all_gather(comm, std::move(shards));
  });
}

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<ShardedParamBase>(module, "ShardedParamBase")
      .def(py::init<>())
      .def("track", &ShardedParamBase::track)
      .def("lend", &ShardedParamBase::lend);
  module.def("moved_params", indices_where(&ShardedParamBase::has_moved, true));
  module.def("params_without_gradient", indices_where(&ShardedParamBase::has_gradient, false));
  module.def("lend_gradients", indices_where(&ShardedParamBase::lend_view, false));
  module.def("take_back_gradients", [](const ShardedParams& params) {
    for (ShardedParamBase* param : params) param->take_back();
  });
  module.def("all_gather_shards", all_gather_agreed, WithoutGil());
}

}  // namespace instep
