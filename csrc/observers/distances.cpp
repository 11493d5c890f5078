#include "observers/distances.h"

#include <ATen/ops/from_blob.h>

#include <cmath>

#include "comm/collectives.h"

namespace instep {
namespace {

// The share of a parameter's norm by which rounding may part two replicas. It adds up as a random
// walk, when the ranks' hardware differs or their rounding is stochastic.
double rounding_in(at::ScalarType dtype, uint64_t steps) {
  const double epsilon = dtype == at::kHalf             ? 0x1p-10
                         : c10::elementSize(dtype) <= 2 ? 0x1p-7
                                                        : 0x1p-23;
  return std::clamp(epsilon * std::sqrt(steps + 1.0), 1e-4, 0.1);
}

}  // namespace

std::vector<Distances::Finding> Distances::measure(Communicator& comm, const Replica& replica,
                                                   const Drift& drift, uint64_t steps) {
  std::vector<Sketch> own;
  for (const auto& [index, ranks] : drift) {
    Tensors values;
    add_values_of(replica.params()[index], values);
    own.push_back(Sketch::of(values));
  }
  std::vector<Sketch> roots = own;
  const auto length = static_cast<int64_t>(roots.size() * Sketch::kLength);
  if (length > 0) broadcast(comm, {at::from_blob(roots.data(), {length}, at::kDouble)}, 0);

  const auto before = std::exchange(from_root_, {});
  std::vector<Finding> findings;
  for (const auto& [index, ranks] : drift) {
    const Sketch& root = roots[findings.size()];
    const Sketch apart = own[findings.size()] - root;
    const at::Tensor& tensor = replica.params()[index].tensor();
    Finding& finding = findings.emplace_back(kClose);
    if (apart.norm() <= rounding_in(tensor.scalar_type(), steps) * root.norm()) continue;
    // Independent noise would have changed by 1.4 times its own size. In a tensor of few values
    // it often changes by less, so more measurements must agree.
    int64_t votes = 0;
    if (const auto last = before.find(index); last != before.end()) {
      const bool lasts = (apart - last->second.apart).norm() < 0.7 * apart.norm();
      votes = std::max<int64_t>(last->second.votes + (lasts ? 1 : -1), 0);
    }
    from_root_[index] = {apart, votes};
    finding = votes >= 2 + std::min<int64_t>(12 / tensor.numel(), 8) ? kStillApart : kApart;
  }
  for (const auto& theirs : comm.gather(findings)) {
    for (size_t i = 0; i < findings.size(); ++i) findings[i] = std::max(findings[i], theirs[i]);
  }
  return findings;
}

}  // namespace instep
