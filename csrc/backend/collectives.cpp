#include "backend/collectives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "transport/shm/host_transport.h"

namespace instep {
namespace {

// Gives a collective plain memory for each tensor, through a temporary where the layout needs one.
class StagingArea {
 public:
  enum Use : uint8_t { kRead, kWrite, kBoth };

  Span span_of(const at::Tensor& tensor, Use use) {
    at::Tensor plain = tensor;
    if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
      plain = at::empty(tensor.sizes(), tensor.options());
      if (use != kWrite) plain.copy_(tensor);
      stagings_.emplace_back(use == kRead ? at::Tensor() : tensor, plain);
    }
    // Only a write may cost a copy-on-write tensor its copy.
    const void* data = use == kRead ? plain.const_data_ptr() : plain.mutable_data_ptr();
    return {static_cast<std::byte*>(const_cast<void*>(data)), plain.nbytes()};
  }

  IoVec iovec_of(TensorList tensors, Use use) {
    IoVec iovec;
    for (const at::Tensor& tensor : tensors) iovec.append(span_of(tensor, use));
    return iovec;
  }

  void copy_back() const {
    for (const auto& [target, temporary] : stagings_) {
      if (target.defined()) target.copy_(temporary);
    }
  }

 private:
  // Like Gloo, a collective is invisible to autograd, and may write to inference tensors.
  const at::AutoDispatchBelowADInplaceOrView below_autograd_;
  std::vector<std::pair<at::Tensor, at::Tensor>> stagings_;
};

void run(const Communicator& comm, CollectiveOp collective) {
  auto& transport = static_cast<HostTransport&>(*comm.transports().cpu);
  transport.start(std::move(collective)).wait(comm.watchdog());
}

ReduceSpec reduction_for(Operation operation, at::ScalarType dtype, int size) {
  const std::vector<double> ones(size, 1);
  if (dtype == at::kBool) {
    const Op op = operation.op;
    const bool is_any = op == Op::kSum || op == Op::kMax || op == Op::kOr;
    const Op logical = is_any ? Op::kOr : Op::kAnd;
    return {Number::kUInt8, op == Op::kXor ? op : logical, {ones}};
  }
  return {number_of(dtype).value(), operation.op,
          operation.averages ? Weights::normalized(ones) : Weights{ones}};
}

void average_integers(const at::Tensor& sum, Operation operation, int size) {
  if (operation.averages && at::isIntegralType(sum.scalar_type(), false)) sum.div_(size, "trunc");
}

std::vector<size_t> bytes_by_rank(TensorList tensors, int size) {
  std::vector<size_t> rank_bytes(size, tensors.front().nbytes() / size);
  if (std::ssize(tensors) == size)
    std::ranges::transform(tensors, rank_bytes.begin(), &at::Tensor::nbytes);
  return rank_bytes;
}

}  // namespace

const char* obstacle_to(Operation operation, at::ScalarType dtype) {
  if (dtype == at::kBool) return operation.averages ? "booleans have no average" : nullptr;
  if (!number_of(dtype)) return "that dtype cannot be reduced";
  if (at::isComplexType(dtype) && operation.op != Op::kSum) return "complex numbers only add up";
  const bool is_bitwise = operation.op >= Op::kAnd;
  return is_bitwise && at::isFloatingType(dtype) ? "bitwise operations need integers" : nullptr;
}

void reduce(Communicator& comm, TensorList tensors, Operation operation, std::optional<int> root) {
  StagingArea staging;
  const bool receives = root.value_or(comm.rank()) == comm.rank();
  CollectiveOp collective = CollectiveOp::all_reduce(
      staging.iovec_of(tensors, receives ? StagingArea::kBoth : StagingArea::kRead),
      reduction_for(operation, tensors.front().scalar_type(), comm.size()));
  collective.root = root;
  if (!receives) collective.target = IoVec::around({}, 0, collective.source.bytes());
  run(comm, std::move(collective));
  staging.copy_back();
  if (!receives) return;
  for (const at::Tensor& tensor : tensors) average_integers(tensor, operation, comm.size());
}

void broadcast(Communicator& comm, const at::Tensor& tensor, int root) {
  StagingArea staging;
  const StagingArea::Use use = comm.rank() == root ? StagingArea::kRead : StagingArea::kWrite;
  run(comm,
      CollectiveOp::broadcast(staging.iovec_of({&tensor, 1}, use), root, comm.rank(), comm.size()));
  staging.copy_back();
}

void all_gather(Communicator& comm, TensorList outputs, const at::Tensor& input) {
  StagingArea staging;
  const std::vector<size_t> rank_bytes = bytes_by_rank(outputs, comm.size());
  IoVec target = staging.iovec_of(outputs, StagingArea::kWrite);
  run(comm, {only_part_of(staging.span_of(input, StagingArea::kRead), rank_bytes, comm.rank()),
             std::move(target), rank_bytes});
  staging.copy_back();
}

void reduce_scatter(Communicator& comm, const at::Tensor& output, TensorList inputs,
                    Operation operation) {
  StagingArea staging;
  const std::vector<size_t> rank_bytes = bytes_by_rank(inputs, comm.size());
  IoVec target =
      only_part_of(staging.span_of(output, StagingArea::kWrite), rank_bytes, comm.rank());
  run(comm, {staging.iovec_of(inputs, StagingArea::kRead), std::move(target), rank_bytes,
             reduction_for(operation, output.scalar_type(), comm.size()),
             /*is_reduce_scatter=*/true});
  staging.copy_back();
  average_integers(output, operation, comm.size());
}

void all_to_all(Communicator& comm, const at::Tensor& output, const at::Tensor& input,
                const std::vector<size_t>& sent) {
  StagingArea staging;
  const Span received = staging.span_of(output, StagingArea::kWrite);
  CollectiveOp collective;
  size_t filled = 0;
  for (const RankBytes& theirs : comm.gather(sent)) {
    const size_t total = collective.rank_bytes.emplace_back(start_of(theirs, comm.size()));
    const Span mine = received.part(filled, theirs[comm.rank()]);
    filled += mine.bytes;
    if (filled > received.bytes) throw Error("all_to_all's output is too small.");
    collective.target.append(IoVec::around(mine, start_of(theirs, comm.rank()), total), 0, total);
  }
  collective.source =
      only_part_of(staging.span_of(input, StagingArea::kRead), collective.rank_bytes, comm.rank());
  run(comm, std::move(collective));
  staging.copy_back();
}

}  // namespace instep
