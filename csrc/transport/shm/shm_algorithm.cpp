#include "transport/shm/shm_algorithm.h"

#include <cstring>

namespace instep {
namespace {

constexpr size_t kKiB = 1024;

// Each slice may be rounded up.
size_t slot_bytes(int size, RingShape shape) {
  return shape.chunk_bytes + (kCutUnit * size);
}

}  // namespace

RingShape RingShape::for_ranks(int size) {
  // Two ranks run side by side and do best while a chunk stays in the L2 cache. More ranks may
  // share cores, where each hand-over costs a context switch, so they take larger chunks.
  return size <= 2 ? RingShape{256 * kKiB, 2} : RingShape{512 * kKiB, 2};
}

size_t Ring::bytes_for(int size, RingShape shape) {
  const size_t each = sizeof(Progress) + (slot_bytes(size, shape) * shape.slots);
  return sizeof(Bell) + (divide_up(each * size, kCacheLine) * kCacheLine);
}

Ring::Ring(std::shared_ptr<std::byte> memory, int rank, int size, RingShape shape, Bell* bell)
    : memory_(std::move(memory)),
      bell_(bell != nullptr ? bell : reinterpret_cast<Bell*>(memory_.get())),
      rank_(rank),
      size_(size),
      shape_(shape),
      kernels_(kernels()) {}

Ring::Progress& Ring::progress(int rank) const {
  return reinterpret_cast<Progress*>(memory_.get() + sizeof(Bell))[rank];
}

std::byte* Ring::slot(int rank, uint64_t chunk) const {
  std::byte* slots = memory_.get() + sizeof(Bell) + (sizeof(Progress) * size_);
  return slots + (((shape_.slots * rank) + (chunk % shape_.slots)) * slot_bytes(size_, shape_));
}

bool Ring::all_reached(std::atomic<uint64_t> Progress::* move, uint64_t count) const {
  for (int rank = 0; rank < size_; ++rank) {
    // Acquires what that rank wrote to its slot, or the end of its reading of ours.
    if (rank != rank_ && (progress(rank).*move).load() < count) return false;
  }
  return true;
}

void Ring::publish(std::atomic<uint64_t> Progress::* move, uint64_t count) {
  (progress(rank_).*move).store(count);  // releases this move's reads and writes of slots
  bell_->ring();
}

void Ring::push(Exchange exchange) {
  const size_t chunks = divide_up(exchange.source.bytes(), shape_.chunk_bytes);
  if (chunks == 0) return;
  std::vector<Slice> firsts;
  firsts.reserve(size_);
  Slice next{};
  for (const size_t lane : exchange.lanes) {
    next.bytes = divide_up(lane, chunks * kCutUnit) * kCutUnit;
    firsts.push_back(next);
    next.start += lane;
    next.place += next.bytes;
  }
  queue_.push_back({std::move(exchange), std::move(firsts), pushed_, pushed_ + chunks});
  pushed_ += chunks;
}

Ring::Slice Ring::Queued::slice(int owner, uint64_t chunk) const {
  const Slice& first = firsts[owner];
  const size_t done = std::min(lanes[owner], first.bytes * (chunk - first_chunk));
  return {first.start + done, std::min(first.bytes, lanes[owner] - done), first.place};
}

void Ring::forget() {
  queue_.clear();
  pushed_ = staged_ = reduced_ = collected_;
}

const Ring::Queued& Ring::exchange_of(uint64_t chunk) const {
  return *std::ranges::find_if(queue_, [&](const Queued& q) { return chunk < q.end_chunk; });
}

bool Ring::can_stage() const {
  if (staged_ == pushed_ || staged_ - collected_ == shape_.slots) return false;
  return staged_ < shape_.slots || all_reached(&Progress::collected, staged_ - shape_.slots + 1);
}

bool Ring::can_reduce() const {
  return reduced_ < staged_ && all_reached(&Progress::staged, reduced_ + 1);
}

bool Ring::can_collect() const {
  if (collected_ == reduced_) return false;
  const Queued& oldest = queue_.front();
  return !oldest.reduction || oldest.is_for_owners_only ||
         all_reached(&Progress::reduced, collected_ + 1);
}

bool Ring::advance() {
  // Oldest chunk first, while its data is still in cache.
  if (can_collect()) {
    collect();
  } else if (can_reduce()) {
    reduce();
  } else if (can_stage()) {
    stage();
  } else {
    return false;
  }
  return true;
}

void Ring::stage() {
  const Queued& exchange = exchange_of(staged_);
  if (exchange.reduction) {
    stage_terms(exchange, *exchange.reduction);
  } else {
    const Slice slice = exchange.slice(rank_, staged_);
    std::byte* place = slot(rank_, staged_) + slice.place;
    exchange.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      std::memcpy(place + offset, span.data, span.bytes);
    });
  }
  publish(&Progress::staged, ++staged_);
}

void Ring::stage_terms(const Queued& exchange, const Reduction& reduction) {
  if (reduction.shares.factors[rank_] == 0) return;
  for (int owner = 0; owner < size_; ++owner) {
    const Slice slice = exchange.slice(owner, staged_);
    exchange.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      // Our own slice is only checked, which also fetches it for the reduce.
      std::byte* to = owner == rank_ ? nullptr : slot(rank_, staged_) + slice.place + offset;
      if (!reduction.looks_for_suspects) {
        if (to != nullptr) std::memcpy(to, span.data, span.bytes);
      } else if (!kernels_.copy_finite(reduction.number, span.data, to, span.bytes) && !suspect_) {
        suspect_ = span.tag;
      }
    });
  }
}

void Ring::reduce() {
  const Queued& exchange = exchange_of(reduced_);
  if (const std::optional<Reduction>& reduction = exchange.reduction) {
    const Slice slice = exchange.slice(rank_, reduced_);
    exchange.source.visit(slice.start, slice.bytes, [&](const Span& source, size_t outer) {
      exchange.target.visit(slice.start + outer, source.bytes, [&](const Span& to, size_t inner) {
        combine(reduction.value(), source.part(inner, to.bytes).data, slice.place + outer + inner,
                to, !exchange.is_for_owners_only);
      });
    });
  }
  publish(&Progress::reduced, ++reduced_);
}

void Ring::combine(const Reduction& reduction, const std::byte* mine, size_t place,
                   const Span& target, bool is_wanted_by_others) {
  terms_.clear();
  for (int rank = 0; rank < size_; ++rank) {
    if (const double factor = reduction.shares.factors[rank]; factor != 0) {
      terms_.push_back({rank == rank_ ? mine : slot(rank, reduced_) + place, factor});
    }
  }
  std::byte* shared = slot(next_after(rank_), reduced_) + place;
  const bool has_target = target.data != nullptr;
  kernels_.combine({reduction.number, reduction.op, terms_.data(), terms_.size(),
                    reduction.shares.divisor, has_target ? target.data : shared,
                    has_target && is_wanted_by_others ? shared : nullptr, target.bytes});
}

void Ring::collect() {
  const Queued& exchange = queue_.front();
  for (int owner = 0; owner < size_; ++owner) {
    if (owner == rank_ && exchange.reduction) continue;
    const Slice slice = exchange.slice(owner, collected_);
    const int keeper = exchange.reduction ? next_after(owner) : owner;
    const std::byte* result = slot(keeper, collected_) + slice.place;
    exchange.target.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      if (span.data != nullptr) std::memcpy(span.data, result + offset, span.bytes);
    });
  }
  publish(&Progress::collected, ++collected_);
  if (collected_ == exchange.end_chunk) queue_.pop_front();
}

}  // namespace instep
