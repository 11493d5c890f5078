#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "transport/control_channel.h"
#include "transport/shm/collective_op.h"
#include "transport/work.h"

namespace instep {

// While one lives, the collectives that its thread issues are instep's own, and not the user's.
class OwnCollective {
 public:
  OwnCollective() { ++depth; }
  OwnCollective(const OwnCollective&) = delete;
  OwnCollective& operator=(const OwnCollective&) = delete;
  ~OwnCollective() { --depth; }

  static bool is_being_issued() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

// The little that instep asks of a c10d process group. Tensors are contiguous. It keeps torch's
// slow-to-compile headers in one file, and lets tests stand in for a backend.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Whether nothing but instep uses it.
  virtual bool is_private() const = 0;

  // What the backend for that device calls itself. Empty if there is none, or it is not known.
  virtual std::string backend_name(c10::Device /*device*/) const { return {}; }
  // Whether waiting for a collective on that device is known to order a stream, and not to block
  // the host. From torch 2.15 on, "nccl" makes a backend called nccl2 or nccl-lazy, and "xccl"
  // xccl2.
  bool is_stream_ordered(c10::Device device) const {
    const std::string name = backend_name(device);
    return name.starts_with("nccl") || name.starts_with("rccl") || name.starts_with("xccl");
  }

  // The user's own group is asked only for sums.
  virtual std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op op) = 0;
  // Whether it has `mean` for this dtype. Scaling before a sum instead would round each rank's
  // values, which at float16's limits gives infinity or zero.
  virtual bool has_mean(at::ScalarType) const { return false; }
  virtual std::unique_ptr<Work> mean(const at::Tensor&, const Weights&) { return nullptr; }
  virtual std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int root) = 0;
  // Row r of `all` becomes rank r's `mine`.
  virtual std::unique_ptr<Work> gather(const at::Tensor& all, const at::Tensor& mine) = 0;

  // In place, on a tensor that has a part for each rank. A group that is not private has no
  // reduce-scatter, and takes an all-gather only if one rank owns everything. The result is there
  // once the Work has been waited for.
  virtual std::unique_ptr<Work> reduce_scatter(const at::Tensor&, const RankBytes&, Op,
                                               const Weights&) {
    return nullptr;
  }
  virtual std::unique_ptr<Work> all_gather(const at::Tensor& tensor, const RankBytes& rank_bytes) {
    const auto owner = std::ranges::max_element(rank_bytes) - rank_bytes.begin();
    return broadcast(tensor, static_cast<int>(owner));
  }

  // Only a backend that `is_stream_ordered` has the rest. Each is one call, in place.

  using Tensors = std::vector<at::Tensor>;
  virtual std::unique_ptr<Work> sum(const Tensors&) { return nullptr; }
  // Only `root` gets the result.
  virtual std::unique_ptr<Work> sum_at(const at::Tensor&, int /*root*/) { return nullptr; }
  // A reduce-scatter and an all-gather, of 1-D tensors that have an equal row for each rank.
  virtual std::unique_ptr<Work> sum_rows(const Tensors&) { return nullptr; }
  virtual std::unique_ptr<Work> gather_rows(const Tensors&) { return nullptr; }
};

// Its messages travel in tensors on `device`.
std::unique_ptr<ControlChannel> make_c10d_control(std::shared_ptr<Group> group, c10::Device device);

}  // namespace instep
