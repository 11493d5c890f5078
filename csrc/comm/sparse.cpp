#include "comm/collectives.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

namespace instep {
namespace {

// What other ranks must know to receive a sparse tensor.
struct Outline {
  int64_t entries = 0;
  int64_t sparse_dims = 0;  // 0 if this rank sends nothing
  at::Layout layout = at::kSparse;
  std::array<int64_t, 2> block{};  // for the blocked layouts
};

// Coordinates and values, in memory of their own.
struct Entries {
  at::Tensor indices;
  at::Tensor values;
};

Entries room_for(const Outline& outline, const at::Tensor& like, at::ScalarType dtype) {
  std::vector<int64_t> shape{outline.entries};
  shape.insert(shape.end(), like.sizes().begin() + outline.sparse_dims, like.sizes().end());
  const at::TensorOptions options(like.device());
  return {at::empty({outline.sparse_dims, outline.entries}, options.dtype(at::kLong)),
          at::empty(shape, options.dtype(dtype))};
}

at::Tensor assemble(const Entries& entries, const at::Tensor& like) {
  return at::_sparse_coo_tensor_unsafe(entries.indices, entries.values, like.sizes(),
                                       entries.values.options().layout(at::kSparse));
}

// The sum of `factors[r]` times rank r's `mine`, over the ranks whose `mine` is defined, divided by
// `divisor`. Every rank adds the same entries in the same order, and so gets the same bits.
at::Tensor combine_sparse(Communicator& comm, const at::Tensor& mine, const at::Tensor& like,
                          at::ScalarType dtype, const Weights& weights) {
  Outline outline;
  at::Tensor coo;
  if (mine.defined()) {
    coo = (mine.is_sparse() ? mine : mine.to_sparse()).coalesce();
    outline = {coo._nnz(), coo.sparse_dim(), mine.layout(), {}};
    if (mine.layout() == at::kSparseBsr || mine.layout() == at::kSparseBsc) {
      const int64_t first = mine.values().dim() - mine.dense_dim() - 2;
      outline.block = {mine.values().size(first), mine.values().size(first + 1)};
    }
  }
  const std::vector<Outline> outlines = comm.gather(outline);

  Tensors indices;
  Tensors values;
  Shards shards;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (outlines[rank].sparse_dims == 0) continue;
    outline = outlines[rank];
    const Entries entries = room_for(outline, like, dtype);
    if (rank == comm.rank()) {
      entries.indices.copy_(coo._indices());
      entries.values.copy_(coo._values());
      if (weights.of(rank) != 1) entries.values.mul_(weights.of(rank));
    }
    shards.push_back(Sharded::owned_by(rank, entries.indices));
    shards.push_back(Sharded::owned_by(rank, entries.values));
    indices.push_back(entries.indices);
    values.push_back(entries.values);
  }
  comm.transports().of(like.device()).all_gather(std::move(shards)).wait(comm.watchdog());

  at::Tensor sum = assemble({at::cat(indices, 1), at::cat(values)}, like).coalesce();
  if (outline.layout == at::kSparse) return sum;
  if (outline.block[0] == 0) return sum.to_sparse(outline.layout);
  return sum.to_sparse(outline.layout, c10::IntArrayRef(outline.block));
}

}  // namespace

at::Tensor mean_of_sparse(Communicator& comm, const Param& param, const Weights& weights) {
  const bool counts = weights.of(comm.rank()) != 0;
  return combine_sparse(comm, counts ? param.grad() : at::Tensor(), param.tensor(),
                        param.grad_dtype(), weights);
}

void broadcast_sparse(Communicator& comm, const at::Tensor& tensor, int root) {
  Weights only_root{std::vector<double>(comm.size(), 0), 1};
  only_root.factors[root] = 1;
  const bool is_root = comm.rank() == root;
  const at::Tensor theirs = combine_sparse(comm, is_root ? tensor.detach() : at::Tensor(), tensor,
                                           tensor.scalar_type(), only_root);
  if (is_root) return;
  if (!tensor.is_sparse()) tensor.resize_as_sparse_(theirs);
  tensor.copy_(theirs);
}

at::Tensor as_sparse_rows(const Param& param) {
  const at::Tensor& gradient = param.grad();
  if (gradient.defined()) return gradient.is_sparse() ? gradient : gradient.to_sparse(1);
  return assemble(room_for({.sparse_dims = 1}, param.tensor(), param.grad_dtype()), param.tensor());
}

}  // namespace instep
