// Sparse tensors, whose size differs from rank to rank. These exchanges run to their end.
#pragma once

#include "comm/communicator.h"
#include "model/replica.h"

namespace instep {

// The weighted mean of all ranks' gradients of `param`, each sparse or undefined. Ranks that count
// have at least one between them. The result has their layout.
at::Tensor mean_of_sparse(Communicator& comm, const Param& param, const Weights& weights);

// Overwrites `tensor`, which has a sparse layout, with the root's.
void broadcast_sparse(Communicator& comm, const at::Tensor& tensor, int root);

// The parameter's gradient, whatever it is, as the sparse rows that an embedding would produce.
at::Tensor as_sparse_rows(const Param& param);

}  // namespace instep
