#include "transport/shm/collective_op.h"

#include <numeric>

namespace instep {

size_t divide_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit;
}

std::vector<size_t> split_evenly(size_t bytes, size_t owners, size_t size) {
  const size_t most = divide_up(bytes, kCutUnit * owners) * kCutUnit;
  std::vector<size_t> rank_bytes(size);
  for (size_t& part_bytes : rank_bytes) {
    part_bytes = std::min(most, bytes);
    bytes -= part_bytes;
  }
  return rank_bytes;
}

IoVec only_part_of(const Span& span, const std::vector<size_t>& rank_bytes, int owner) {
  return IoVec::around(span, std::reduce(rank_bytes.begin(), rank_bytes.begin() + owner),
                       std::reduce(rank_bytes.begin(), rank_bytes.end()));
}

IoVec only_part_of(const IoVec& whole, const std::vector<size_t>& rank_bytes, int owner) {
  IoVec result;
  result.append({.bytes = std::reduce(rank_bytes.begin(), rank_bytes.begin() + owner)});
  whole.visit(result.bytes(), rank_bytes[owner],
              [&](const Span& span, size_t) { result.append(span); });
  result.append({.bytes = whole.bytes() - result.bytes()});
  return result;
}

CollectiveOp CollectiveOp::all_reduce(IoVec data, ReduceSpec reduction) {
  const size_t size = reduction.weights.factors.size();
  CollectiveOp collective{{}, data, split_evenly(data.bytes(), size, size), std::move(reduction)};
  collective.source = std::move(data);
  return collective;
}

CollectiveOp CollectiveOp::broadcast(IoVec data, int root, int rank, int size) {
  CollectiveOp collective{.rank_bytes = std::vector<size_t>(size)};
  collective.rank_bytes[root] = data.bytes();
  (rank == root ? collective.target : collective.source).append({.bytes = data.bytes()});
  (rank == root ? collective.source : collective.target) = std::move(data);
  return collective;
}

}  // namespace instep
