#include "backend/collectives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "transport/transport.h"

namespace instep {
namespace {

// Lends tensors' values to one exchange as plain memory.
class Loan {
 public:
  enum Use : uint8_t { kRead, kWrite, kBoth };

  Span span_of(const at::Tensor& tensor, Use use) {
    at::Tensor plain = tensor;
    if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
      plain = at::empty(tensor.sizes(), tensor.options());
      if (use != kWrite) plain.copy_(tensor);
      detours_.emplace_back(use == kRead ? at::Tensor() : tensor, plain);
    }
    // Only a write may cost a copy-on-write tensor its copy.
    const void* data = use == kRead ? plain.const_data_ptr() : plain.mutable_data_ptr();
    return {static_cast<std::byte*>(const_cast<void*>(data)), plain.nbytes()};
  }

  Run run_of(TensorList tensors, Use use) {
    Run run;
    for (const at::Tensor& tensor : tensors) run.append(span_of(tensor, use));
    return run;
  }

  void settle() const {
    for (const auto& [target, temporary] : detours_) {
      if (target.defined()) target.copy_(temporary);
    }
  }

 private:
  // Like Gloo, a collective is invisible to autograd, and may write to inference tensors.
  const at::AutoDispatchBelowADInplaceOrView below_autograd_;
  std::vector<std::pair<at::Tensor, at::Tensor>> detours_;
};

Reduction reduction_for(Operation operation, at::ScalarType dtype, int size) {
  const std::vector<double> ones(size, 1);
  if (dtype == at::kBool) {
    const Op op = operation.op;
    const bool is_any = op == Op::kSum || op == Op::kMax || op == Op::kOr;
    const Op logical = is_any ? Op::kOr : Op::kAnd;
    return {Number::kUInt8, op == Op::kXor ? op : logical, {ones}};
  }
  return {number_of(dtype).value(), operation.op,
          operation.averages ? Shares::from_weights(ones) : Shares{ones}};
}

void average_integers(const at::Tensor& sum, Operation operation, int size) {
  if (operation.averages && at::isIntegralType(sum.scalar_type(), false)) sum.div_(size, "trunc");
}

std::vector<size_t> lanes_of(TensorList tensors, int size) {
  std::vector<size_t> lanes(size, tensors.front().nbytes() / size);
  if (std::ssize(tensors) == size)
    std::ranges::transform(tensors, lanes.begin(), &at::Tensor::nbytes);
  return lanes;
}

}  // namespace

const char* obstacle_to(Operation operation, at::ScalarType dtype) {
  if (dtype == at::kBool) return operation.averages ? "booleans have no average" : nullptr;
  if (!number_of(dtype)) return "that dtype cannot be reduced";
  if (at::isComplexType(dtype) && operation.op != Op::kSum) return "complex numbers only add up";
  const bool is_bitwise = operation.op >= Op::kAnd;
  return is_bitwise && at::isFloatingType(dtype) ? "bitwise operations need integers" : nullptr;
}

void reduce(Line& line, TensorList tensors, Operation operation, std::optional<int> root) {
  Loan loan;
  const bool receives = root.value_or(line.rank()) == line.rank();
  Exchange exchange =
      Exchange::all_reduce(loan.run_of(tensors, receives ? Loan::kBoth : Loan::kRead),
                           reduction_for(operation, tensors.front().scalar_type(), line.size()));
  if (!receives) exchange.target = Run::around({}, 0, exchange.source.bytes());
  line.exchange(std::move(exchange));
  loan.settle();
  if (!receives) return;
  for (const at::Tensor& tensor : tensors) average_integers(tensor, operation, line.size());
}

void broadcast(Line& line, const at::Tensor& tensor, int root) {
  Loan loan;
  const Loan::Use use = line.rank() == root ? Loan::kRead : Loan::kWrite;
  line.exchange(
      Exchange::broadcast(loan.run_of({&tensor, 1}, use), root, line.rank(), line.size()));
  loan.settle();
}

void all_gather(Line& line, TensorList outputs, const at::Tensor& input) {
  Loan loan;
  const std::vector<size_t> lanes = lanes_of(outputs, line.size());
  Run target = loan.run_of(outputs, Loan::kWrite);
  line.exchange(
      {only_lane(loan.span_of(input, Loan::kRead), lanes, line.rank()), std::move(target), lanes});
  loan.settle();
}

void reduce_scatter(Line& line, const at::Tensor& output, TensorList inputs, Operation operation) {
  Loan loan;
  const std::vector<size_t> lanes = lanes_of(inputs, line.size());
  Run target = only_lane(loan.span_of(output, Loan::kWrite), lanes, line.rank());
  line.exchange({loan.run_of(inputs, Loan::kRead), std::move(target), lanes,
                 reduction_for(operation, output.scalar_type(), line.size()),
                 /*is_for_owners_only=*/true});
  loan.settle();
  average_integers(output, operation, line.size());
}

}  // namespace instep
