#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "transport/transport.h"

namespace instep {

// What one rank keeps of a reduce-scattered gradient (ZeRO-2). Between steps the parameter's
// `.grad` is a placeholder, a tensor without memory that forwards in-place operations to this
// object. The user clears the gradient by setting `.grad` to None. Not thread safe.
class GradShard {
 public:
  // `local_shard` fills one block of memory, and holds this rank's range, which begins at `start`.
  GradShard(std::vector<ShardRange> ranges, int64_t start, at::Tensor local_shard)
      : ranges_(std::move(ranges)), start_(start), local_shard_(std::move(local_shard)) {}

  const std::vector<ShardRange>& ranges() const { return ranges_; }
  // The sum of the means received since the gradient was last cleared. The memory is kept from step
  // to step, because the allocator would scatter it.
  const at::Tensor& local_shard() const { return local_shard_; }

  // Between these two, `gradient` is an ordinary tensor: what has not been reduced yet. They nest,
  // for a parameter that two wrappers share.
  void open(at::Tensor& gradient, const at::Tensor& placeholder);
  void close(at::Tensor& gradient, const at::Tensor& placeholder, bool was_used);
  // `flat` is a whole gradient, in which this rank's range has been averaged.
  void receive(const at::Tensor& flat);
  // Whether the next mean may be written straight into the local shard. `receive` then gets an
  // undefined tensor.
  bool claim() { return !has_local_shard_ && !std::exchange(is_claimed_, true); }
  void clear() { has_local_shard_ = is_wanted_ = false; }

  // What was added to the placeholder on this rank, if anything. Whole, and not yet reduced.
  at::Tensor unreduced;

 private:
  const std::vector<ShardRange> ranges_;
  const int64_t start_;
  const at::Tensor local_shard_;

  int openings_ = 0;
  bool has_local_shard_ = false;
  bool is_claimed_ = false;  // in this step
  bool is_wanted_ = false;   // if false, no rank used the parameter and the shard holds only zeros
};

}  // namespace instep
