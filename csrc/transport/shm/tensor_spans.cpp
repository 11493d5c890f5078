#include "transport/shm/tensor_spans.h"

namespace instep {
namespace {

// The shards in the order of their owners, with each rank's memory as source and target.
CollectiveOp by_owner(const Shards& shards, int size) {
  std::vector<IoVec> parts(size);
  for (const Sharded& sharded : shards) {
    const Span whole = span_of(sharded);
    const size_t width = sharded.tensor.element_size();
    for (const auto& [owner, start, length] : sharded.ranges) {
      parts[owner].append(whole.part(start * width, length * width));
    }
  }
  CollectiveOp collective;
  for (const IoVec& part : parts) {
    collective.source.append(part, 0, part.bytes());
    collective.rank_bytes.push_back(part.bytes());
  }
  return collective;
}

}  // namespace

Span span_of(const TensorRef& ref) {
  return {static_cast<std::byte*>(ref.tensor.mutable_data_ptr()), ref.tensor.nbytes(), ref.tag};
}

IoVec iovec_of(const TensorRefs& refs) {
  IoVec iovec;
  iovec.reserve(refs.size());
  for (const TensorRef& ref : refs) iovec.append(span_of(ref));
  return iovec;
}

CollectiveOp reduce_scatter_of(const Shards& shards, int rank, int size) {
  CollectiveOp collective = by_owner(shards, size);
  collective.target.append({.bytes = start_of(collective.rank_bytes, rank)});
  for (const Sharded& sharded : shards) {
    const auto own = std::ranges::find(sharded.ranges, rank, &ShardRange::owner);
    if (own == sharded.ranges.end()) continue;
    const size_t width = sharded.tensor.element_size();
    collective.target.append(sharded.result.defined()
                                 ? span_of({sharded.result})
                                 : span_of(sharded).part(own->start * width, own->length * width));
  }
  collective.target.append({.bytes = collective.source.bytes() - collective.target.bytes()});
  collective.is_reduce_scatter = true;
  return collective;
}

CollectiveOp all_gather_of(const Shards& shards, int rank, int size) {
  CollectiveOp collective = by_owner(shards, size);
  const IoVec all = std::move(collective.source);
  collective.source = only_part_of(all, collective.rank_bytes, rank);
  const size_t start = start_of(collective.rank_bytes, rank);
  const size_t end = start + collective.rank_bytes[rank];
  collective.target.append(all, 0, start);
  collective.target.append({.bytes = end - start});
  collective.target.append(all, end, all.bytes() - end);
  return collective;
}

}  // namespace instep
