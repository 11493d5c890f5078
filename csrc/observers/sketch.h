#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace instep {

// A count sketch: each of a tensor's values is added to one of a few sums, with a sign that its
// position decides. It is linear, so the distance between two sketches estimates that between the
// tensors, which then need not travel.
struct Sketch {
  static constexpr size_t kLength = 32;

  // Of the floating-point and complex ones among `tensors`. It waits for their devices.
  static Sketch of(const std::vector<at::Tensor>& tensors);

  Sketch operator-(const Sketch& other) const;
  double norm() const;

  std::array<double, kLength> sums{};
};

}  // namespace instep
