#include "transport/hierarchical/hierarchical_algorithm.h"

namespace instep {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// Less than 1/kSmallestPart of a buffer is not worth a network collective of its own.
constexpr size_t kSmallestPart = 8;

}  // namespace

HierarchicalShape HierarchicalShape::for_hosts(const Hosts& hosts) {
  // The network cuts a buffer into one message for each host, which should not be tiny.
  return {ShmShape::for_ranks(hosts.local_size()),
          std::clamp(hosts.count() * kMiB / 2, 2 * kMiB, 4 * kMiB), 6};
}

size_t HierarchicalAlgorithm::bytes_for(const Hosts& hosts, HierarchicalShape shape) {
  return sizeof(FutexEvent) + (2 * ShmAlgorithm::bytes_for(hosts.local_size(), shape.shm));
}

HierarchicalAlgorithm::HierarchicalAlgorithm(const std::shared_ptr<std::byte>& memory, Hosts hosts,
                                             HierarchicalShape shape,
                                             std::unique_ptr<Network> network)
    : hosts_(std::move(hosts)),
      local_rank_(hosts_.local_rank()),
      leaders_(hosts_.fewest_ranks()),
      shape_(shape),
      network_(std::move(network)),
      event_(memory, reinterpret_cast<FutexEvent*>(memory.get())),
      reduce_scatter_({memory, memory.get() + sizeof(FutexEvent)}, local_rank_, hosts_.local_size(),
                      shape.shm, event_.get()),
      all_gather_({memory, memory.get() + sizeof(FutexEvent) +
                               ShmAlgorithm::bytes_for(hosts_.local_size(), shape.shm)},
                  local_rank_, hosts_.local_size(), shape.shm, event_.get()) {}

void HierarchicalAlgorithm::push(CollectiveOp collective) {
  if (collective.reduction) cut_reduction(collective);
  // Otherwise each rank's part is a broadcast, and a reduction of one rank's bytes is a copy of
  // them.
  size_t start = 0;
  for (int owner = 0; owner < hosts_.size(); start += collective.rank_bytes[owner++]) {
    if (collective.reduction || collective.rank_bytes[owner] == 0) continue;
    ReduceSpec copy{Number::kUInt8, Op::kOr};
    for (const int rank : hosts_.neighbours())
      copy.weights.factors.push_back(rank == owner ? 1 : 0);
    cut(collective, start, collective.rank_bytes[owner], copy, hosts_.host_of(owner));
  }
  blocks_.back().is_last = true;
  ++pending_;
}

void HierarchicalAlgorithm::cut_reduction(const CollectiveOp& collective) {
  const Weights& weights = collective.reduction->weights;
  ReduceSpec local = *collective.reduction;
  local.weights.factors.clear();
  for (const int rank : hosts_.neighbours()) local.weights.factors.push_back(weights.factors[rank]);

  // The hosts' rounded parts of a float16 mean could add up to infinity, or each be zero.
  Weights by_host{std::vector<double>(hosts_.count()), weights.divisor};
  for (int rank = 0; rank < hosts_.size(); ++rank) {
    by_host.factors[hosts_.host_of(rank)] += weights.factors[rank];
  }
  const bool sends_mean = local.number == Number::kFloat16 && local.op == Op::kSum &&
                          (weights.divisor != 1 || std::ranges::max(weights.factors) < 1);
  if (const double share = by_host.factors[hosts_.host_of(hosts_.rank())];
      sends_mean && share > 0) {
    local.weights.divisor = share;
  }
  const size_t first = blocks_.size();
  cut(collective, 0, collective.source.bytes(), local, std::nullopt);
  for (size_t i = first; sends_mean && i < blocks_.size(); ++i) blocks_[i].host_weights = by_host;
}

void HierarchicalAlgorithm::cut(const CollectiveOp& collective, size_t start, size_t bytes,
                                const ReduceSpec& reduction, std::optional<int> root_host) {
  for (const size_t end = start + bytes; start < end; start += bytes) {
    bytes = std::min(end - start, leaders_ * shape_.buffer_bytes);
    const size_t busy =
        std::clamp<size_t>(bytes * kSmallestPart / shape_.buffer_bytes, 1, leaders_);
    blocks_.push_back({collective.source.part(start, bytes), collective.target.part(start, bytes),
                       reduction, root_host, split_evenly(bytes, busy, hosts_.local_size())});
  }
}

IoVec HierarchicalAlgorithm::buffer_of(const Block& block) const {
  return only_part_of(Span{block.buffer.get(), block.rank_bytes[local_rank_]}, block.rank_bytes,
                      local_rank_);
}

bool HierarchicalAlgorithm::can_start_reduce_scatter() const {
  return began_reduce_scatter_ < std::min(blocks_.size(), shape_.buffers);
}

bool HierarchicalAlgorithm::can_start_network() const {
  return began_network_ < began_reduce_scatter_ &&
         reduce_scatter_.has_passed(blocks_[began_network_].mark);
}

bool HierarchicalAlgorithm::can_start_all_gather() const {
  if (began_all_gather_ == began_network_ || failure_) return false;
  const Block& block = blocks_[began_all_gather_];
  return !block.work || block.work->is_done();
}

bool HierarchicalAlgorithm::can_retire() const {
  return began_all_gather_ > 0 && all_gather_.has_passed(blocks_.front().mark);
}

bool HierarchicalAlgorithm::can_advance() const {
  return can_start_network() || can_start_all_gather() || can_retire() ||
         can_start_reduce_scatter() || all_gather_.can_advance() || reduce_scatter_.can_advance();
}

bool HierarchicalAlgorithm::advance() {
  // The network first, since it is the slowest.
  if (can_start_network()) {
    start_network(blocks_[began_network_++]);
  } else if (can_start_all_gather()) {
    start_all_gather(blocks_[began_all_gather_++]);
  } else if (can_retire()) {
    retire();
  } else if (can_start_reduce_scatter()) {
    start_reduce_scatter(blocks_[began_reduce_scatter_++]);
  } else {
    return reduce_scatter_.advance() || all_gather_.advance();
  }
  return true;
}

void HierarchicalAlgorithm::start_reduce_scatter(Block& block) {
  if (block.rank_bytes[local_rank_] > 0) {
    if (spare_.empty()) {
      spare_.push_back(std::make_shared_for_overwrite<std::byte[]>(shape_.buffer_bytes));
    }
    block.buffer = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!block.root_host || block.root_host == hosts_.host_of(hosts_.rank())) {
    reduce_scatter_.push({std::move(block.source), buffer_of(block), block.rank_bytes,
                          block.reduction,
                          /*is_reduce_scatter=*/true});
  }
  block.mark = reduce_scatter_.mark();
}

void HierarchicalAlgorithm::start_network(Block& block) {
  const size_t bytes = block.rank_bytes[local_rank_];
  if (bytes == 0) return;
  if (block.root_host) {
    block.work = network_->broadcast(block.buffer, bytes, *block.root_host);
  } else if (block.host_weights) {
    block.work = network_->mean(block.buffer, bytes, *block.host_weights);
  } else {
    block.work = network_->reduce(block.buffer, bytes, block.reduction.number, block.reduction.op);
  }
  block.work->then([event = event_] { event->notify(); });
}

void HierarchicalAlgorithm::start_all_gather(Block& block) {
  if (block.work) failure_ = block.work->failure();
  if (failure_) {
    --began_all_gather_;
    return;
  }
  all_gather_.push({buffer_of(block), std::move(block.target), block.rank_bytes});
  block.mark = all_gather_.mark();
}

void HierarchicalAlgorithm::retire() {
  if (blocks_.front().buffer) spare_.push_back(std::move(blocks_.front().buffer));
  if (blocks_.front().is_last) --pending_;
  blocks_.pop_front();
  --began_reduce_scatter_;
  --began_network_;
  --began_all_gather_;
}

void HierarchicalAlgorithm::forget() {
  reduce_scatter_.forget();
  all_gather_.forget();
  blocks_.clear();
  began_reduce_scatter_ = began_network_ = began_all_gather_ = pending_ = 0;
}

}  // namespace instep
