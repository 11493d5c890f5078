// Every operator queues its CPU kernel on aliases of the device's memory.
#include "operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "allocator.h"
#include "device.h"

namespace sim {
namespace {

using at::Tensor;
using c10::IValue;
using std::optional;
using Stack = std::vector<IValue>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
std::atomic<bool> launches_block = false;

Event launch(StreamId stream, const std::string& name, const std::vector<Use>& uses,
             std::function<void()> kernel) {
  if (launches_block) synchronize_device(stream / kStreamsPerDevice);
  return enqueue_checked(stream, name, uses, std::move(kernel));
}

Tensor empty(c10::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// As with CUDA, a copy to or from the host makes it wait, unless the copy is non-blocking and,
// towards the host, the memory is pinned.
Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const auto is_mapped = [](const Tensor& t) {
    return !t.is_cpu() || is_pinned(t.storage().data());
  };
  const StreamId stream = current_stream((from.is_cpu() ? to : from).device());
  const StreamId receiver = to.is_cpu() ? stream : current_stream(to.device());
  const Tensor source = is_mapped(from) ? host_alias(from) : from.detach().clone();
  const Tensor target = is_mapped(to) ? host_alias(to) : at::empty(to.sizes(), to.options());
  wait_event(stream, record(receiver));
  const Event end =
      launch(stream, "copy_", {{from, false}, {to, true}}, [=] { target.copy_(source); });
  wait_event(receiver, end);
  if (!is_mapped(to) || (!non_blocking && (from.is_cpu() || to.is_cpu()))) synchronize(end);
  if (!is_mapped(to)) to.copy_(target);
  return to;
}

void record_tensor(Tensor& tensor, c10::Stream stream) {
  if (!is_ordering_ignored()) record_stream(tensor.storage().data_ptr(), id_of(stream));
}

// Replaces each tensor in an argument, and each device by the CPU.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : Tensor();
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> tensors;
  map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// A CPU tensor among the arguments is read at the launch.
Tensor for_kernel(const Tensor& tensor) {
  if (!tensor.is_cpu()) return host_alias(tensor);
  Tensor copy = tensor.detach().clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

// The arguments outlive the call, since torch 2.11 reads several `out` tensors after dropping them.
Stack results_of(const c10::OperatorHandle& op, const Stack& arguments) {
  Stack stack = arguments;
  op.callBoxed(&stack);
  return stack;
}

// One call of an operator that computes something.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), name_(op.schema().name()), arguments_(std::move(arguments)) {}

  Stack run() {
    const c10::Device device = common_device();
    const c10::DeviceGuard guard(device);
    const StreamId stream = current_stream(device);
    if (needs_values()) synchronize(launch(stream, name_, uses(), [] {}));
    const Stack rehearsed = needs_values() || needs_shapes() ? rehearse() : Stack();

    std::vector<Use> used = uses();
    Stack results;
    std::vector<std::vector<Tensor>> new_outputs(op_.schema().returns().size());
    for (size_t r = 0; r < new_outputs.size(); ++r) {
      if (const c10::AliasInfo* alias = op_.schema().returns()[r].alias_info()) {
        results.push_back(argument_with(*alias));
        continue;
      }
      results.push_back(map_tensors(rehearsed[r], [&](const Tensor& like) {
        Tensor made =
            at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
        used.push_back({made, true});
        new_outputs[r].push_back(host_alias(made));
        return made;
      }));
    }
    Stack inputs;
    for (const IValue& argument : arguments_) inputs.push_back(map_tensors(argument, for_kernel));
    const Event end = launch(stream, name_, used, [op = op_, inputs, new_outputs] {
      const Stack stack = results_of(op, inputs);
      for (size_t r = 0; r < new_outputs.size(); ++r) {
        const std::vector<Tensor> computed = tensors_in(stack[r]);
        for (size_t i = 0; i < new_outputs[r].size(); ++i) new_outputs[r][i].copy_(computed[i]);
      }
    });
    // These draw on the CPU's generator, so they must not run after a later manual_seed.
    if (op_.hasTag(at::Tag::nondeterministic_seeded)) await(end);
    return results;
  }

 private:
  const c10::Argument& formal(size_t index) const { return op_.schema().arguments()[index]; }

  c10::Device common_device() const {
    optional<c10::Device> device;
    for (const IValue& argument : arguments_) {
      if (argument.isDevice() && !device) device = argument.toDevice();
      for (const Tensor& tensor : tensors_in(argument)) {
        const bool may_be_on_host = tensor.dim() == 0 || name_.find("index") != std::string::npos;
        if (tensor.is_cpu() && may_be_on_host) continue;
        TORCH_CHECK(!tensor.is_cpu() && device.value_or(tensor.device()) == tensor.device(),
                    "Expected all tensors to be on the same device, in ", name_);
        device = tensor.device();
      }
    }
    return device.value();
  }

  bool writes(size_t index) const {
    // Its schema does not say so.
    if (name_ == "aten::native_batch_norm" && formal(index).name().starts_with("running_")) {
      return arguments_[5].toBool();
    }
    return formal(index).alias_info() != nullptr && formal(index).alias_info()->isWrite();
  }

  std::vector<Use> uses() const {
    std::vector<Use> uses;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      for (const Tensor& tensor : tensors_in(arguments_[i])) uses.push_back({tensor, writes(i)});
    }
    return uses;
  }

  IValue argument_with(const c10::AliasInfo& alias) const {
    size_t index = 0;
    while (formal(index).alias_info() == nullptr || *formal(index).alias_info() != alias) ++index;
    return arguments_[index];
  }

  // Whether it returns a number, or a shape that depends on the data, so that the host must wait.
  bool needs_values() const {
    return (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index") ||
           std::ranges::any_of(op_.schema().returns(), [](const c10::Argument& result) {
             return result.type()->str().find("Tensor") == std::string::npos;
           });
  }

  bool is_output(size_t index) const {
    return formal(index).is_out() && arguments_[index].isTensor();
  }

  bool needs_shapes() const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (is_output(i) && arguments_[i].toTensor().numel() == 0) return true;
    }
    return std::ranges::any_of(op_.schema().returns(), [](const c10::Argument& result) {
      return result.alias_info() == nullptr;
    });
  }

  // Runs the kernel on zeros, or on the real values, to learn the shapes of its results.
  Stack rehearse() const {
    const bool is_real = needs_values();
    Stack stack;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      stack.push_back(map_tensors(arguments_[i], [&](const Tensor& tensor) {
        if (tensor.is_cpu() || (is_real && !writes(i))) return for_kernel(tensor);
        return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type()).zero_();
      }));
    }
    Stack results = results_of(op_, stack);
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (is_output(i)) arguments_[i].toTensor().resize_(stack[i].toTensor().sizes());
    }
    return results;
  }

  const c10::OperatorHandle op_;
  const std::string name_;
  const Stack arguments_;
};

// The CPU's kernels for these touch only sizes, strides and the storage's own allocator.
bool is_metadata_only(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::resize_" || schema.name() == "aten::is_set_to";
}

// Runs the CPU's kernel on copies, while the host waits.
void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& formals = op.schema().arguments();
  const Stack arguments = torch::jit::pop(*stack, formals.size());
  c10::Device device = current_device();
  Stack copies;
  for (const IValue& argument : arguments) {
    copies.push_back(map_tensors(argument, [&](const Tensor& tensor) {
      if (!tensor.is_cpu()) device = tensor.device();
      return tensor.cpu();
    }));
  }
  copies = results_of(op, copies);
  for (size_t r = 0; r < copies.size(); ++r) {
    const IValue result = map_tensors(copies[r], [&](const Tensor& t) { return t.to(device); });
    const bool is_in_place = op.schema().returns()[r].alias_info() != nullptr;
    const IValue& target = formals.back().is_out() ? arguments.back() : arguments.front();
    stack->push_back(is_in_place ? target.toTensor().copy_(result.toTensor()) : result);
  }
}

void run_sparse_operator(const c10::OperatorHandle& op, Stack* stack) {
  // The CPU's kernels for these only call operators on the indices and the values.
  static const std::set<std::string> kPortable{"_coalesced_",
                                               "_dimI",
                                               "_dimV",
                                               "_indices",
                                               "_nnz",
                                               "_sparse_coo_tensor_with_dims",
                                               "_sparse_coo_tensor_with_dims_and_tensors",
                                               "_values",
                                               "clone",
                                               "copy_",
                                               "copy_sparse_to_sparse_",
                                               "dense_dim",
                                               "empty",
                                               "empty_like",
                                               "indices",
                                               "is_coalesced",
                                               "resize_as_sparse_",
                                               "sparse_dim",
                                               "sparse_resize_",
                                               "sparse_resize_and_clear_",
                                               "values"};
  if (!kPortable.contains(op.schema().name().substr(std::size("aten:")))) {
    return run_on_host(op, stack);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  if (is_metadata_only(op.schema())) {
    const c10::DeviceGuard guard(torch::jit::peek(*stack, 0, count).toTensor().device());
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  std::ranges::move(Call(op, torch::jit::pop(*stack, count)).run(), std::back_inserter(*stack));
}

// With autocast's own cache, so that two forwards share the cast of a weight, as on CUDA.
template <bool kLowers>
void run_autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  const at::ScalarType dtype = kLowers ? at::autocast::get_autocast_dtype(kDeviceType) : at::kFloat;
  for (IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (!argument.isTensor()) continue;
    argument = at::autocast::cached_cast(dtype, argument.toTensor(), kDeviceType);
  }
  op.callBoxed(stack);
}

}  // namespace

void set_blocking_launches(bool blocking) {
  launches_block = blocking;
}

// NOLINTBEGIN(bugprone-throwing-static-initialization): torch's way to register operators
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_tensor);
  // Their composite kernels, which win over a fallback, raise or decompose.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
  }
  for (const char* name : {"_to_sparse", "_to_sparse.sparse_dim", "_embedding_bag_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_sparse_operator>());
}

// Their composite kernels are for dense tensors.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char* name : {"_nnz", "clone", "copy_", "dense_dim", "empty_like", "indices",
                           "is_coalesced", "sparse_dim", "values", "add.Tensor", "add_.Tensor",
                           "mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor", "_to_dense"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_sparse_operator>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {"addmm", "bmm", "conv2d", "linear", "matmul", "mm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_autocast<true>>());
  }
  for (const char* name : {"cross_entropy_loss", "layer_norm", "mse_loss", "pow.Tensor_Scalar"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_autocast<false>>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
// NOLINTEND(bugprone-throwing-static-initialization)

}  // namespace sim
