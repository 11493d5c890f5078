#include "transport/shm/collective_op.h"

#include <numeric>

namespace instep {

size_t divide_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit;
}

RankBytes split_evenly(size_t bytes, size_t owners, size_t size) {
  const size_t most = divide_up(bytes, kCutUnit * owners) * kCutUnit;
  RankBytes rank_bytes(size);
  for (size_t& part_bytes : rank_bytes) {
    part_bytes = std::min(most, bytes);
    bytes -= part_bytes;
  }
  return rank_bytes;
}

size_t start_of(const RankBytes& rank_bytes, int owner) {
  return std::reduce(rank_bytes.begin(), rank_bytes.begin() + owner);
}

RankBytes overlaps(const RankBytes& rank_bytes, size_t start, size_t bytes) {
  RankBytes result;
  result.reserve(rank_bytes.size());
  size_t first = 0;
  for (const size_t length : rank_bytes) {
    result.push_back(std::clamp(first + length, start, start + bytes) -
                     std::clamp(first, start, start + bytes));
    first += length;
  }
  return result;
}

IoVec only_part_of(const Span& span, const RankBytes& rank_bytes, int owner) {
  return IoVec::around(span, start_of(rank_bytes, owner),
                       std::reduce(rank_bytes.begin(), rank_bytes.end()));
}

IoVec only_part_of(const IoVec& whole, const RankBytes& rank_bytes, int owner) {
  IoVec result;
  result.append({.bytes = start_of(rank_bytes, owner)});
  result.append(whole, result.bytes(), rank_bytes[owner]);
  result.append({.bytes = whole.bytes() - result.bytes()});
  return result;
}

CollectiveOp CollectiveOp::slice(size_t index, size_t count) const {
  CollectiveOp result;
  size_t start = 0;
  for (const size_t bytes : rank_bytes) {
    const size_t most = divide_up(bytes, kCutUnit * count) * kCutUnit;
    const size_t before = std::min(bytes, most * index);
    const size_t length = result.rank_bytes.emplace_back(std::min(most, bytes - before));
    result.source.append(source, start + before, length);
    result.target.append(target, start + before, length);
    start += bytes;
  }
  return result;
}

CollectiveOp CollectiveOp::all_reduce(IoVec data, ReduceSpec reduction) {
  const size_t size = reduction.weights.factors.size();
  CollectiveOp collective{{}, data, split_evenly(data.bytes(), size, size), std::move(reduction)};
  collective.source = std::move(data);
  return collective;
}

CollectiveOp CollectiveOp::broadcast(IoVec data, int root, int rank, int size) {
  CollectiveOp collective{.rank_bytes = RankBytes(size)};
  collective.rank_bytes[root] = data.bytes();
  (rank == root ? collective.target : collective.source).append({.bytes = data.bytes()});
  (rank == root ? collective.source : collective.target) = std::move(data);
  return collective;
}

}  // namespace instep
