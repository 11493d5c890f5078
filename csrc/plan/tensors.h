// Bucket assignment for real tensors, with torch's arguments and results.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/logger.h"
#include "plan/assign.h"

namespace instep {

BucketKey bucket_key_of(at::ScalarType dtype, c10::Device device);

// `expect_sparse` and `indices` are empty or have one entry per tensor. With `indices`, a tensor is
// called by its entry there, in the result and in `expect_sparse`, and buckets stay in the order
// they closed; without, they are sorted by their first tensor. Bad input is logged and thrown.
std::vector<Bucket> assign_tensors(std::span<const at::Tensor* const> tensors,
                                   const std::vector<int64_t>& limits,
                                   const std::vector<bool>& expect_sparse,
                                   const std::vector<int64_t>& indices, const Log& log);

}  // namespace instep
