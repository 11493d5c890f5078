// Turns c10d's arguments into CallSignatures, noting there what is wrong with them.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "backend/collectives.h"

namespace instep {

using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;

// The tensors of an all-gather or a reduce-scatter: this rank's part, and all ranks' parts, in a
// list or end to end in one tensor.
struct Parted {
  at::Tensor own;
  Tensors all;
};

bool are_dense(const Tensors& tensors);
// For the tensors that a call writes. An expanded one has no room for its result.
void require_writable(const Tensors& tensors, CallSignature& call);
Tensors flatten(const Lists& lists);
std::vector<Parted> pair_up(const Tensors& own, const Tensors& all);

CallSignature call_on(std::string_view name, const Tensors& tensors, int64_t root = -1);
CallSignature rooted(std::string_view name, const Tensors& tensors, int64_t root, int size);
CallSignature parted(std::string_view name, const std::vector<Parted>& parts, bool are_lists,
                     int rank, int size);

// Names `op` in the call.
Operation operation_for(const c10d::ReduceOp& op, const Tensors& tensors, CallSignature& call);
// The elements for each rank, when the first dimension is cut by `splits`, or else evenly.
std::vector<int64_t> amounts_in(const at::Tensor& tensor, std::vector<int64_t> splits, int size,
                                CallSignature& call);

}  // namespace instep
