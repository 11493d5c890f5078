#include "transport/hierarchical/hierarchical_algorithm.h"

namespace instep {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// A share smaller than this part of a buffer is not worth a network collective of its own.
constexpr size_t kSmallestShare = 8;

}  // namespace

TwoLevelShape TwoLevelShape::for_hosts(const Hosts& hosts) {
  // The network cuts a buffer into one message for each host, which should not be tiny.
  return {RingShape::for_ranks(hosts.local_size()),
          std::clamp(hosts.count() * kMiB / 2, 2 * kMiB, 4 * kMiB), 6};
}

size_t TwoLevel::bytes_for(const Hosts& hosts, TwoLevelShape shape) {
  return sizeof(Bell) + (2 * Ring::bytes_for(hosts.local_size(), shape.ring));
}

TwoLevel::TwoLevel(const std::shared_ptr<std::byte>& memory, Hosts hosts, TwoLevelShape shape,
                   std::unique_ptr<Network> network)
    : hosts_(std::move(hosts)),
      local_rank_(hosts_.local_rank()),
      carriers_(hosts_.fewest_ranks()),
      shape_(shape),
      network_(std::move(network)),
      bell_(memory, reinterpret_cast<Bell*>(memory.get())),
      inward_({memory, memory.get() + sizeof(Bell)}, local_rank_, hosts_.local_size(), shape.ring,
              bell_.get()),
      outward_(
          {memory, memory.get() + sizeof(Bell) + Ring::bytes_for(hosts_.local_size(), shape.ring)},
          local_rank_, hosts_.local_size(), shape.ring, bell_.get()) {}

void TwoLevel::push(Exchange exchange) {
  if (exchange.reduction) {
    cut(exchange, 0, exchange.source.bytes(), within_host(*exchange.reduction), std::nullopt);
    return;
  }
  // Each lane is a broadcast, and a reduction of one rank's bytes is a copy of them.
  size_t start = 0;
  for (int owner = 0; owner < hosts_.size(); start += exchange.lanes[owner++]) {
    if (exchange.lanes[owner] == 0) continue;
    Reduction copy{Number::kUInt8, Op::kOr};
    for (const int rank : hosts_.neighbours()) copy.shares.factors.push_back(rank == owner ? 1 : 0);
    cut(exchange, start, exchange.lanes[owner], copy, hosts_.host_of(owner));
  }
}

Reduction TwoLevel::within_host(const Reduction& reduction) const {
  Reduction local = reduction;
  local.shares.factors.clear();
  for (const int rank : hosts_.neighbours()) {
    local.shares.factors.push_back(reduction.shares.factors[rank]);
  }
  return local;
}

void TwoLevel::cut(const Exchange& exchange, size_t start, size_t bytes, const Reduction& reduction,
                   std::optional<int> root_host) {
  for (const size_t end = start + bytes; start < end; start += bytes) {
    bytes = std::min(end - start, carriers_ * shape_.buffer_bytes);
    const size_t busy =
        std::clamp<size_t>(bytes * kSmallestShare / shape_.buffer_bytes, 1, carriers_);
    pieces_.push_back({exchange.source.part(start, bytes), exchange.target.part(start, bytes),
                       reduction, root_host, even_lanes(bytes, busy, hosts_.local_size())});
  }
}

Run TwoLevel::buffer_of(const Piece& piece) const {
  return only_lane(Span{piece.buffer.get(), piece.shares[local_rank_]}, piece.shares, local_rank_);
}

bool TwoLevel::can_go_inward() const {
  return gone_inward_ < std::min(pieces_.size(), shape_.buffers);
}

bool TwoLevel::can_go_across() const {
  return gone_across_ < gone_inward_ && inward_.has_passed(pieces_[gone_across_].mark);
}

bool TwoLevel::can_go_outward() const {
  if (gone_outward_ == gone_across_ || failure_) return false;
  const Piece& piece = pieces_[gone_outward_];
  return !piece.pending || piece.pending->is_done();
}

bool TwoLevel::can_retire() const {
  return gone_outward_ > 0 && outward_.has_passed(pieces_.front().mark);
}

bool TwoLevel::can_advance() const {
  return can_go_across() || can_go_outward() || can_retire() || can_go_inward() ||
         outward_.can_advance() || inward_.can_advance();
}

bool TwoLevel::advance() {
  // The network first, since it is the slowest.
  if (can_go_across()) {
    go_across(pieces_[gone_across_++]);
  } else if (can_go_outward()) {
    go_outward(pieces_[gone_outward_++]);
  } else if (can_retire()) {
    retire();
  } else if (can_go_inward()) {
    go_inward(pieces_[gone_inward_++]);
  } else {
    return inward_.advance() || outward_.advance();
  }
  return true;
}

void TwoLevel::go_inward(Piece& piece) {
  if (piece.shares[local_rank_] > 0) {
    if (spare_.empty()) {
      spare_.push_back(std::make_shared_for_overwrite<std::byte[]>(shape_.buffer_bytes));
    }
    piece.buffer = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!piece.root_host || piece.root_host == hosts_.host_of(hosts_.rank())) {
    inward_.push({std::move(piece.source), buffer_of(piece), piece.shares, piece.reduction,
                  /*is_for_owners_only=*/true});
  }
  piece.mark = inward_.mark();
}

void TwoLevel::go_across(Piece& piece) {
  const size_t bytes = piece.shares[local_rank_];
  if (bytes == 0) return;
  piece.pending = piece.root_host ? network_->broadcast(piece.buffer, bytes, *piece.root_host)
                                  : network_->reduce(piece.buffer, bytes, piece.reduction.number,
                                                     piece.reduction.op);
  piece.pending->then([bell = bell_] { bell->ring(); });
}

void TwoLevel::go_outward(Piece& piece) {
  if (piece.pending) failure_ = piece.pending->failure();
  if (failure_) {
    --gone_outward_;
    return;
  }
  outward_.push({buffer_of(piece), std::move(piece.target), piece.shares});
  piece.mark = outward_.mark();
}

void TwoLevel::retire() {
  if (pieces_.front().buffer) spare_.push_back(std::move(pieces_.front().buffer));
  pieces_.pop_front();
  --gone_inward_;
  --gone_across_;
  --gone_outward_;
}

void TwoLevel::forget() {
  inward_.forget();
  outward_.forget();
  pieces_.clear();
  gone_inward_ = gone_across_ = gone_outward_ = 0;
}

}  // namespace instep
