#include "observers/sketch.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

namespace instep {

Sketch Sketch::of(const std::vector<at::Tensor>& tensors) {
  constexpr int64_t kAtOnce = int64_t{1} << 20;
  Sketch sketch;
  std::mt19937 places;  // NOLINT(*-msc*,*-random-generator-seed): all ranks need the same numbers
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_meta() || !(tensor.is_floating_point() || tensor.is_complex())) continue;
    at::Tensor values = tensor.detach().cpu().to_dense().resolve_conj();
    values = (values.is_complex() ? at::view_as_real(values) : values).reshape(-1);
    for (int64_t first = 0; first < values.numel(); first += kAtOnce) {
      const at::Tensor part = values.slice(0, first, first + kAtOnce).to(at::kDouble).contiguous();
      for (const double value : std::span(part.const_data_ptr<double>(), part.numel())) {
        const auto place = places();
        if (std::isfinite(value))
          sketch.sums[place / 2 % kLength] += place % 2 == 0 ? value : -value;
      }
    }
  }
  return sketch;
}

Sketch Sketch::operator-(const Sketch& other) const {
  Sketch difference;
  std::ranges::transform(sums, other.sums, difference.sums.begin(), std::minus());
  return difference;
}

double Sketch::norm() const {
  return std::sqrt(std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0));
}

}  // namespace instep
