#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "kernels/kernels.h"
#include "transport/pending.h"

namespace instep {

// The little that instep asks of a c10d process group. Tensors are contiguous. It keeps torch's
// slow-to-compile headers in one file, and lets tests stand in for a backend.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Whether nothing but instep uses it.
  virtual bool is_private() const = 0;

  // Whether waiting for a collective on that device orders a stream, and does not block the host.
  virtual bool is_stream_ordered(c10::Device device) const = 0;

  // The user's own group is asked only for sums.
  virtual std::unique_ptr<Pending> reduce(const at::Tensor& tensor, Op op) = 0;
  // Only `root` needs the result.
  virtual std::unique_ptr<Pending> sum_at(const at::Tensor& tensor, int /*root*/) {
    return reduce(tensor, Op::kSum);
  }
  virtual std::unique_ptr<Pending> broadcast(const at::Tensor& tensor, int root) = 0;
  // Row r of `all` becomes rank r's `mine`.
  virtual std::unique_ptr<Pending> gather(const at::Tensor& all, const at::Tensor& mine) = 0;
};

}  // namespace instep
