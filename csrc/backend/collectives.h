// The collectives that instep runs itself, as CollectiveOps. Tensors are dense and on the CPU, in
// any layout; one that is not contiguous goes through a temporary. The communicator's CPU
// transport is a HostTransport.
#pragma once

#include <optional>
#include <span>

#include "backend/call_signature.h"

namespace instep {

using TensorList = std::span<const at::Tensor>;

struct Operation {
  Op op = Op::kSum;
  bool averages = false;
};

// Null if instep can apply `operation` to this dtype, or else why not.
const char* obstacle_to(Operation operation, at::ScalarType dtype);

// The tensors share a dtype. With a `root`, the other ranks' are left as they are.
void reduce(Communicator& comm, TensorList tensors, Operation operation, std::optional<int> root);
void broadcast(Communicator& comm, const at::Tensor& tensor, int root);
// There is one of `outputs` or `inputs` for each rank, or a single one that holds them all in turn.
void all_gather(Communicator& comm, TensorList outputs, const at::Tensor& input);
void reduce_scatter(Communicator& comm, const at::Tensor& output, TensorList inputs,
                    Operation operation);
// `sent` has the bytes of `input` for each rank, and `output` has room for what all send this one.
// Only for ranks of one host: between hosts it would move as much as an all-gather.
void all_to_all(Communicator& comm, const at::Tensor& output, const at::Tensor& input,
                const std::vector<size_t>& sent);

}  // namespace instep
