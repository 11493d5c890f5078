#pragma once

#include <ATen/core/Tensor.h>

#include "comm/communicator.h"

namespace instep {

// What all ranks must agree on about one collective.
struct CallSignature {
  struct Form {
    at::ScalarType dtype;
    bool is_sparse;
    c10::SmallVector<int64_t, 4> sizes;
  };

  std::string_view name;
  std::string_view op;  // of a reduction
  int64_t root = -1;
  c10::SmallVector<Form, 1> forms;
  // Of an all-to-all, whose ranks differ: the elements that this one sends to, and expects from,
  // each. They are not part of the digest.
  std::vector<int64_t> sends;
  std::vector<int64_t> expects;
  // What is wrong with this rank's arguments. It is raised once all ranks have heard.
  std::string problem;

  void add(const at::Tensor& tensor);
  void add_dtype(const at::Tensor& tensor) { forms.push_back({tensor.scalar_type(), false, {-1}}); }
  // Keeps the first problem.
  void require(bool holds, const char* otherwise);

  uint64_t digest() const;
  // "all_reduce(SUM) of float32 [2, 3]".
  std::string describe() const;
};

// Runs `move` if all ranks made the same, valid, call. If not, all ranks throw and the communicator
// stays usable.
void perform(Communicator& comm, const CallSignature& call, const std::function<void()>& move);
// For `move`: starts a collective of Gloo's, and waits for it.
void pass_on(Communicator& comm, const std::function<std::unique_ptr<Work>()>& start);

}  // namespace instep
