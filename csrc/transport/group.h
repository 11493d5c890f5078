#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "transport/waiter.h"

namespace instep {

// A collective that has been issued.
class Pending {
 public:
  virtual ~Pending() = default;
  // Whether `wait` would return, or fail, at once.
  virtual bool is_done() = 0;
  virtual void wait(Waiter& waiter) = 0;
};

// The little that instep asks of a c10d process group. Tensors are contiguous. It keeps torch's
// slow-to-compile headers in one file, and lets tests stand in for a backend.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual std::unique_ptr<Pending> sum(const at::Tensor& tensor) = 0;
  virtual std::unique_ptr<Pending> broadcast(const at::Tensor& tensor, int root) = 0;
  // Row r of `all` becomes rank r's `mine`.
  virtual std::unique_ptr<Pending> gather(const at::Tensor& all, const at::Tensor& mine) = 0;
};

}  // namespace instep
