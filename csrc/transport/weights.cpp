#include "transport/weights.h"

#include <algorithm>
#include <cmath>

namespace instep {

Weights Weights::normalized(std::vector<double> weights) {
  const double largest = std::ranges::max(weights);
  if (largest == 0) return {std::move(weights), 1};
  double total = 0;
  for (double& weight : weights) {
    weight /= largest;
    total += weight;
  }
  const double scale = std::exp2(-std::ceil(std::log2(total)));
  for (double& weight : weights) weight *= scale;
  return {std::move(weights), total * scale};
}

bool Weights::nobody_counts() const {
  return std::ranges::max(factors) == 0;
}

}  // namespace instep
