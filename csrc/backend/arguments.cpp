#include "backend/arguments.h"

#include <ATen/MemoryOverlap.h>

#include <numeric>

namespace instep {

Operation operation_for(const c10d::ReduceOp& op, const Tensors& tensors, CallSignature& call) {
  // In the order of c10d::ReduceOp::RedOpType.
  constexpr std::array<std::pair<std::string_view, Op>, 8> kOps{{{"SUM", Op::kSum},
                                                                 {"AVG", Op::kSum},
                                                                 {"PRODUCT", Op::kProduct},
                                                                 {"MIN", Op::kMin},
                                                                 {"MAX", Op::kMax},
                                                                 {"BAND", Op::kAnd},
                                                                 {"BOR", Op::kOr},
                                                                 {"BXOR", Op::kXor}}};
  call.require(op.op_ < kOps.size(), "that operation is not supported");
  if (op.op_ >= kOps.size()) return {};
  call.op = kOps.at(op.op_).first;
  const Operation operation{kOps.at(op.op_).second, op.op_ == c10d::ReduceOp::AVG};
  for (const at::Tensor& tensor : tensors) {
    const char* obstacle = obstacle_to(operation, tensor.scalar_type());
    call.require(obstacle == nullptr, obstacle);
  }
  return operation;
}

bool are_dense(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_quantized();
  });
}

void require_writable(const Tensors& tensors, CallSignature& call) {
  for (const at::Tensor& tensor : tensors) {
    call.require(
        tensor.layout() != at::kStrided || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
        "it cannot write to an expanded tensor, whose elements share memory: pass a clone()");
  }
}

CallSignature call_on(std::string_view name, const Tensors& tensors, int64_t root) {
  CallSignature call{.name = name, .root = root};
  for (const at::Tensor& tensor : tensors) call.add(tensor);
  return call;
}

Tensors flatten(const Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<Parted> pair_up(const Tensors& own, const Tensors& all) {
  std::vector<Parted> parts(own.size());
  for (size_t i = 0; i < own.size(); ++i) parts[i] = {own[i], {all.at(i)}};
  return parts;
}

CallSignature rooted(std::string_view name, const Tensors& tensors, int64_t root, int size) {
  CallSignature call = call_on(name, tensors, root);
  call.require(0 <= root && root < size, "the root is not a rank of the group");
  return call;
}

CallSignature parted(std::string_view name, const std::vector<Parted>& parts, bool are_lists,
                     int rank, int size) {
  CallSignature call{.name = name};
  for (const auto& [own, all] : parts) {
    call.require(are_dense({own}) && are_dense(all), "it takes dense CPU tensors");
    call.require(
        std::ranges::count(all, own.scalar_type(), &at::Tensor::scalar_type) == std::ssize(all),
        "its inputs and outputs differ in dtype");
    const bool fits = are_lists ? std::ssize(all) == size && all[rank].numel() == own.numel()
                                : all[0].numel() == own.numel() * size;
    call.require(fits, "the tensors for all ranks do not fit this rank's own");
    const auto is_alike = [&all](const at::Tensor& part) { return part.sizes() == all[0].sizes(); };
    if (!are_lists || !fits) {
      call.add(own);
    } else if (std::ranges::all_of(all, is_alike)) {
      call.add(all[0]);
    } else {
      for (const at::Tensor& part : all) call.add(part);
    }
  }
  return call;
}

std::vector<int64_t> amounts_in(const at::Tensor& tensor, std::vector<int64_t> splits, int size,
                                CallSignature& call) {
  const int64_t rows = tensor.dim() == 0 ? -1 : tensor.size(0);
  if (splits.empty()) splits.assign(size, rows / size);
  call.require(std::ssize(splits) == size && std::ranges::min(splits) >= 0 &&
                   std::reduce(splits.begin(), splits.end()) == rows,
               "its split sizes, one for each rank, do not add up to the first dimension");
  for (int64_t& split : splits) split *= rows > 0 ? tensor.numel() / rows : 0;
  return splits;
}

}  // namespace instep
