#include "transport/shm/collective_op.h"

#include <numeric>

namespace instep {

size_t divide_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit;
}

std::vector<size_t> even_lanes(size_t bytes, size_t owners, size_t size) {
  const size_t most = divide_up(bytes, kCutUnit * owners) * kCutUnit;
  std::vector<size_t> lanes(size);
  for (size_t& lane : lanes) {
    lane = std::min(most, bytes);
    bytes -= lane;
  }
  return lanes;
}

Run only_lane(const Span& span, const std::vector<size_t>& lanes, int owner) {
  return Run::around(span, std::reduce(lanes.begin(), lanes.begin() + owner),
                     std::reduce(lanes.begin(), lanes.end()));
}

Run only_lane(const Run& whole, const std::vector<size_t>& lanes, int owner) {
  Run result;
  result.append({.bytes = std::reduce(lanes.begin(), lanes.begin() + owner)});
  whole.visit(result.bytes(), lanes[owner], [&](const Span& span, size_t) { result.append(span); });
  result.append({.bytes = whole.bytes() - result.bytes()});
  return result;
}

Exchange Exchange::all_reduce(Run data, Reduction reduction) {
  const size_t size = reduction.shares.factors.size();
  Exchange exchange{{}, data, even_lanes(data.bytes(), size, size), std::move(reduction)};
  exchange.source = std::move(data);
  return exchange;
}

Exchange Exchange::broadcast(Run data, int root, int rank, int size) {
  Exchange exchange{.lanes = std::vector<size_t>(size)};
  exchange.lanes[root] = data.bytes();
  (rank == root ? exchange.target : exchange.source).append({.bytes = data.bytes()});
  (rank == root ? exchange.source : exchange.target) = std::move(data);
  return exchange;
}

}  // namespace instep
