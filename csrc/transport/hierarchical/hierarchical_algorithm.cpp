#include "transport/hierarchical/hierarchical_algorithm.h"

#include <numeric>
#include <utility>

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
      inward_({memory, memory.get() + sizeof(FutexEvent)}, local_rank_, hosts_.local_size(),
              shape.shm, event_.get()),
      outward_({memory, memory.get() + sizeof(FutexEvent) +
                            ShmAlgorithm::bytes_for(hosts_.local_size(), shape.shm)},
               local_rank_, hosts_.local_size(), shape.shm, event_.get()) {}

void HierarchicalAlgorithm::push(CollectiveOp collective) {
  const auto reductions = std::make_shared<const Reductions>(reductions_for(collective));
  const int host = hosts_.host_of(hosts_.rank());
  RankBytes owner_bytes;
  for (const int rank : hosts_.neighbours()) owner_bytes.push_back(collective.rank_bytes[rank]);
  const CollectiveOp whole = by_host(std::move(collective));

  const size_t bytes = whole.source.bytes();
  const size_t count = divide_up(bytes, leaders_ * shape_.buffer_bytes);
  const size_t busy =
      std::clamp<size_t>(bytes / count * kSmallestPart / shape_.buffer_bytes, 1, leaders_);
  for (size_t index = 0, sent = 0; index < count; ++index) {
    Block block{.reductions = reductions,
                .buffer_bytes = RankBytes(hosts_.local_size()),
                .leader_bytes = RankBytes(hosts_.local_size())};
    for (size_t leader = 0; leader < busy; ++leader) {
      CollectiveOp slice = whole.slice((index * busy) + leader, count * busy);
      block.buffer_bytes[leader] = slice.source.bytes();
      block.target.append(slice.target, 0, slice.target.bytes());
      if (reductions->within_host) {
        block.source.append(slice.source, 0, slice.source.bytes());
      } else {
        block.source.append(slice.source, start_of(slice.rank_bytes, host), slice.rank_bytes[host]);
        block.leader_bytes[leader] = slice.rank_bytes[host];
      }
      if (std::cmp_equal(leader, local_rank_)) block.host_bytes = std::move(slice.rank_bytes);
    }
    if (!reductions->within_host) {
      block.owner_bytes = overlaps(owner_bytes, sent, block.source.bytes());
      sent += block.source.bytes();
    }
    if (block.target.bytes() > 0) blocks_.push_back(std::move(block));
  }
  blocks_.back().is_last = true;
  ++pending_;
}

HierarchicalAlgorithm::Reductions HierarchicalAlgorithm::reductions_for(
    const CollectiveOp& collective) const {
  if (!collective.reduction) return {};
  const Weights& weights = collective.reduction->weights;
  ReduceSpec within = *collective.reduction;
  within.weights.factors.clear();
  for (const int rank : hosts_.neighbours())
    within.weights.factors.push_back(weights.factors[rank]);
  ReduceSpec between{within.number, within.op, {std::vector<double>(hosts_.count(), 1)}};

  // The hosts' rounded parts of a float16 mean could add up to infinity, or each be zero.
  const bool sends_mean = within.number == Number::kFloat16 && within.op == Op::kSum &&
                          (weights.divisor != 1 || std::ranges::max(weights.factors) < 1);
  if (sends_mean) {
    between.weights = {std::vector<double>(hosts_.count()), weights.divisor};
    for (int rank = 0; rank < hosts_.size(); ++rank) {
      between.weights.factors[hosts_.host_of(rank)] += weights.factors[rank];
    }
    const double share = between.weights.factors[hosts_.host_of(hosts_.rank())];
    if (share > 0) within.weights.divisor = share;
  }
  return {std::move(within), std::move(between), sends_mean,
          collective.is_reduce_scatter || collective.root.has_value()};
}

// The same memory with a part for each host. An all-reduce has no owners, and is one part.
CollectiveOp HierarchicalAlgorithm::by_host(CollectiveOp collective) const {
  const size_t bytes = collective.source.bytes();
  if (collective.root) {
    collective.rank_bytes.assign(hosts_.count(), 0);
    collective.rank_bytes[hosts_.host_of(*collective.root)] = bytes;
    return collective;
  }
  if (collective.reduction && !collective.is_reduce_scatter) {
    collective.rank_bytes = {bytes};
    return collective;
  }
  RankBytes starts(hosts_.size());
  std::exclusive_scan(collective.rank_bytes.begin(), collective.rank_bytes.end(), starts.begin(),
                      size_t{0});
  CollectiveOp result;
  for (const std::vector<int>& members : hosts_.members()) {
    const size_t before = result.source.bytes();
    for (const int rank : members) {
      result.source.append(collective.source, starts[rank], collective.rank_bytes[rank]);
      result.target.append(collective.target, starts[rank], collective.rank_bytes[rank]);
    }
    result.rank_bytes.push_back(result.source.bytes() - before);
  }
  return result;
}

IoVec HierarchicalAlgorithm::buffer_of(const Block& block) const {
  return only_part_of(Span{block.buffer.get(), block.buffer_bytes[local_rank_]}, block.buffer_bytes,
                      local_rank_);
}

bool HierarchicalAlgorithm::can_start_inward() const {
  return began_inward_ < std::min(blocks_.size(), shape_.buffers);
}

bool HierarchicalAlgorithm::can_start_network() const {
  return began_network_ < began_inward_ && inward_.has_passed(blocks_[began_network_].mark);
}

bool HierarchicalAlgorithm::can_start_outward() const {
  if (began_outward_ == began_network_ || failure_) return false;
  const Block& block = blocks_[began_outward_];
  return !block.work || block.work->is_done();
}

bool HierarchicalAlgorithm::can_retire() const {
  return began_outward_ > 0 && outward_.has_passed(blocks_.front().mark);
}

bool HierarchicalAlgorithm::can_advance() const {
  return can_start_network() || can_start_outward() || can_retire() || can_start_inward() ||
         outward_.can_advance() || inward_.can_advance();
}

bool HierarchicalAlgorithm::advance() {
  // The network first, since it is the slowest.
  if (can_start_network()) {
    start_network(blocks_[began_network_++]);
  } else if (can_start_outward()) {
    start_outward(blocks_[began_outward_++]);
  } else if (can_retire()) {
    retire();
  } else if (can_start_inward()) {
    start_inward(blocks_[began_inward_++]);
  } else {
    return inward_.advance() || outward_.advance();
  }
  return true;
}

void HierarchicalAlgorithm::start_inward(Block& block) {
  if (block.buffer_bytes[local_rank_] > 0) {
    if (spare_.empty()) {
      const size_t bytes = shape_.buffer_bytes + (hosts_.count() * kCutUnit);  // see `slice`
      spare_.push_back(std::make_shared_for_overwrite<std::byte[]>(bytes));
    }
    block.buffer = std::move(spare_.back());
    spare_.pop_back();
  }
  if (const auto& reduction = block.reductions->within_host) {
    inward_.push({std::move(block.source), buffer_of(block), block.buffer_bytes, reduction,
                  /*is_reduce_scatter=*/true});
  } else {
    Span outgoing{.bytes = block.leader_bytes[local_rank_]};
    if (outgoing.bytes > 0) {
      outgoing.data =
          block.buffer.get() + start_of(block.host_bytes, hosts_.host_of(hosts_.rank()));
    }
    inward_.push({std::move(block.source), only_part_of(outgoing, block.leader_bytes, local_rank_),
                  block.owner_bytes});
  }
  block.mark = inward_.mark();
}

void HierarchicalAlgorithm::start_network(Block& block) {
  const size_t bytes = block.buffer_bytes[local_rank_];
  if (bytes == 0) return;
  const auto& [within_host, reduction, is_mean_of_means, is_scattered] = *block.reductions;
  if (!reduction) {
    block.work = network_->all_gather(block.buffer, block.host_bytes);
  } else if (is_scattered) {
    block.work = network_->reduce_scatter(block.buffer, block.host_bytes, *reduction);
  } else if (is_mean_of_means) {
    block.work = network_->mean(block.buffer, bytes, reduction->weights);
  } else {
    block.work = network_->reduce(block.buffer, bytes, reduction->number, reduction->op);
  }
  block.work->then([event = event_] { event->notify(); });
}

void HierarchicalAlgorithm::start_outward(Block& block) {
  if (block.work) failure_ = block.work->failure();
  if (failure_) {
    --began_outward_;
    return;
  }
  outward_.push({buffer_of(block), std::move(block.target), block.buffer_bytes});
  block.mark = outward_.mark();
}

void HierarchicalAlgorithm::retire() {
  if (blocks_.front().buffer) spare_.push_back(std::move(blocks_.front().buffer));
  if (blocks_.front().is_last) --pending_;
  blocks_.pop_front();
  --began_inward_;
  --began_network_;
  --began_outward_;
}

void HierarchicalAlgorithm::forget() {
  inward_.forget();
  outward_.forget();
  blocks_.clear();
  began_inward_ = began_network_ = began_outward_ = pending_ = 0;
}

}  // namespace instep
