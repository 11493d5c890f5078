// CPU tensors as the memory of a CollectiveOp. The caller keeps the tensors alive.
#pragma once

#include "transport/shm/collective_op.h"
#include "transport/transport.h"

namespace instep {

Span span_of(const TensorRef& ref);
IoVec iovec_of(const TensorRefs& refs);

// In place, on `rank` of `size`. The reduce-scatter has yet to be given its reduction.
CollectiveOp reduce_scatter_of(const Shards& shards, int rank, int size);
CollectiveOp all_gather_of(const Shards& shards, int rank, int size);

}  // namespace instep
