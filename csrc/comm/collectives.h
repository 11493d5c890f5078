// Collectives on tensors of any layout. They run to their end.
#pragma once

#include "comm/communicator.h"
#include "model/replica.h"

namespace instep {

// Gives every rank the root's values of `tensors`, which the ranks have found to match. It leaves
// the version counters of dense tensors alone, so graphs that saved them stay valid.
void broadcast(Communicator& comm, const Tensors& tensors, int root);
// The same, with each shard's owner as its root. A tensor of several shards fills a block of
// memory.
void all_gather(Communicator& comm, Shards shards);

// The weighted mean of all ranks' gradients of `param`, each sparse or undefined. Ranks that count
// have at least one between them. The result has their layout.
at::Tensor mean_of_sparse(Communicator& comm, const Param& param, const Weights& weights);

// Overwrites `tensor`, which has a sparse layout, with the root's.
void broadcast_sparse(Communicator& comm, const at::Tensor& tensor, int root);

// The parameter's gradient, whatever it is, as the sparse rows that an embedding would produce.
at::Tensor as_sparse_rows(const Param& param);

Tensors buffers_of(const Replica& replica);

// An alias with a version counter of its own, in which each value of an expanded tensor stands
// once.
at::Tensor writable_alias(const at::Tensor& tensor);
// A strided tensor itself if it is a plain block, or else a copy of its writable alias.
at::Tensor as_block(const at::Tensor& tensor);

}  // namespace instep
