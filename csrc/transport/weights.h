#pragma once

#include <vector>

namespace instep {

// How much each rank counts in a mean: (sum of factors[r] * x[r]) / divisor.
//
// The factors are the weights scaled by a power of two so that they add up to at most 1. That
// scaling is exact and keeps the sum from overflowing, so equal weights give precisely
// (sum of x) / ranks.
struct Weights {
  std::vector<double> factors;
  double divisor = 1;

  // Weights are finite and not negative. If all are 0, so are the factors.
  static Weights normalized(std::vector<double> weights);

  double of(int rank) const { return factors[rank] / divisor; }
  bool nobody_counts() const;
};

}  // namespace instep
