#include "transport/shm/shm_algorithm.h"

#include <cstring>

namespace instep {
namespace {

constexpr size_t kKiB = 1024;

// Each slice may be rounded up.
size_t slot_bytes(int size, ShmShape shape) {
  return shape.chunk_bytes + (kCutUnit * size);
}

}  // namespace

ShmShape ShmShape::for_ranks(int size, size_t threads) {
  // Two ranks run side by side and do best while a chunk stays in the L2 cache. More ranks may
  // share cores, where each hand-over costs a context switch, so they take larger chunks.
  return {(size <= 2 ? 256 : 512) * kKiB, 2 * threads};
}

size_t ShmAlgorithm::bytes_for(int size, ShmShape shape) {
  const size_t each = sizeof(ChunkCounts) + (slot_bytes(size, shape) * shape.slots);
  return sizeof(FutexEvent) + (divide_up(each * size, kCacheLine) * kCacheLine);
}

ShmAlgorithm::ShmAlgorithm(std::shared_ptr<std::byte> memory, int rank, int size, ShmShape shape,
                           FutexEvent* event)
    : memory_(std::move(memory)),
      event_(event != nullptr ? event : reinterpret_cast<FutexEvent*>(memory_.get())),
      rank_(rank),
      size_(size),
      shape_(shape),
      kernels_(kernels()),
      scratch_(shape.slots) {}

ShmAlgorithm::ChunkCounts& ShmAlgorithm::counts_of(int rank) const {
  return reinterpret_cast<ChunkCounts*>(memory_.get() + sizeof(FutexEvent))[rank];
}

std::byte* ShmAlgorithm::slot(int rank, uint64_t chunk) const {
  std::byte* slots = memory_.get() + sizeof(FutexEvent) + (sizeof(ChunkCounts) * size_);
  return slots + (((shape_.slots * rank) + (chunk % shape_.slots)) * slot_bytes(size_, shape_));
}

uint64_t ShmAlgorithm::reached(std::atomic<uint64_t> ChunkCounts::* move, uint64_t limit) const {
  for (int rank = 0; rank < size_; ++rank) {
    // Acquires what that rank wrote to its slot, or the end of its reading of ours.
    if (rank != rank_) limit = std::min(limit, (counts_of(rank).*move).load());
  }
  return limit;
}

void ShmAlgorithm::publish(std::atomic<uint64_t> ChunkCounts::* move, uint64_t count) {
  (counts_of(rank_).*move).store(count);  // releases this move's reads and writes of slots
  event_->notify();
}

void ShmAlgorithm::push(CollectiveOp collective) {
  const size_t chunks = divide_up(collective.source.bytes(), shape_.chunk_bytes);
  if (chunks == 0) return;
  std::vector<Slice> firsts;
  firsts.reserve(size_);
  Slice next{};
  for (const size_t part_bytes : collective.rank_bytes) {
    next.bytes = divide_up(part_bytes, chunks * kCutUnit) * kCutUnit;
    firsts.push_back(next);
    next.start += part_bytes;
    next.slot_offset += next.bytes;
  }
  queue_.push_back({std::move(collective), std::move(firsts), pushed_, pushed_ + chunks});
  pushed_ += chunks;
}

ShmAlgorithm::Slice ShmAlgorithm::Queued::slice(int owner, uint64_t chunk) const {
  const Slice& first = firsts[owner];
  const size_t done = std::min(rank_bytes[owner], first.bytes * (chunk - first_chunk));
  return {first.start + done, std::min(first.bytes, rank_bytes[owner] - done), first.slot_offset};
}

void ShmAlgorithm::forget() {
  queue_.clear();
  pushed_ = staged_ = reduced_ = collected_;
}

const ShmAlgorithm::Queued& ShmAlgorithm::collective_of(uint64_t chunk) const {
  return *std::ranges::find_if(queue_, [&](const Queued& q) { return chunk < q.end_chunk; });
}

uint64_t ShmAlgorithm::stageable() const {
  if (staged_ == pushed_ || staged_ - collected_ == shape_.slots) return 0;
  return std::min(pushed_, reached(&ChunkCounts::collected, collected_) + shape_.slots) - staged_;
}

uint64_t ShmAlgorithm::reducible() const {
  return reduced_ == staged_ ? 0 : reached(&ChunkCounts::staged, staged_) - reduced_;
}

uint64_t ShmAlgorithm::collectable() const {
  if (collected_ == reduced_) return 0;
  const Queued& oldest = queue_.front();
  const uint64_t end = std::min(reduced_, oldest.end_chunk);
  if (!oldest.reduction || oldest.is_reduce_scatter) return end - collected_;
  return std::max(collected_, reached(&ChunkCounts::reduced, end)) - collected_;
}

bool ShmAlgorithm::advance() {
  // Oldest chunk first, while its data is still in cache.
  if (uint64_t ready = collectable(); ready > 0) {
    collected_ += on_chunks(&ShmAlgorithm::collect, collected_, ready);
    publish(&ChunkCounts::collected, collected_);
    if (collected_ == queue_.front().end_chunk) queue_.pop_front();
  } else if (ready = reducible(); ready > 0) {
    reduced_ += on_chunks(&ShmAlgorithm::reduce, reduced_, ready);
    publish(&ChunkCounts::reduced, reduced_);
  } else if (ready = stageable(); ready > 0) {
    for (const uint64_t end = staged_ + on_chunks(&ShmAlgorithm::stage, staged_, ready);
         staged_ < end; ++staged_) {
      const auto tag = std::exchange(scratch_of(staged_).non_finite, std::nullopt);
      if (!non_finite_) non_finite_ = tag;
    }
    publish(&ChunkCounts::staged, staged_);
  } else {
    return false;
  }
  return true;
}

uint64_t ShmAlgorithm::on_chunks(void (ShmAlgorithm::*move)(uint64_t), uint64_t first,
                                 uint64_t ready) {
  // Only those of one collective, since the next may use the same memory.
  const uint64_t count =
      std::min({ready, shape_.slots / 2, collective_of(first).end_chunk - first});
  if (parallel_for_ == nullptr || count <= 1) {
    (this->*move)(first);
    return 1;
  }
  parallel_for_(count, [&](size_t index) { (this->*move)(first + index); });
  return count;
}

void ShmAlgorithm::stage(uint64_t chunk) {
  const Queued& collective = collective_of(chunk);
  if (collective.reduction) return stage_terms(collective, chunk);
  const Slice slice = collective.slice(rank_, chunk);
  std::byte* staged = slot(rank_, chunk) + slice.slot_offset;
  collective.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
    std::memcpy(staged + offset, span.data, span.bytes);
  });
}

void ShmAlgorithm::stage_terms(const Queued& collective, uint64_t chunk) {
  const ReduceSpec& reduction = collective.reduction.value();
  if (reduction.weights.factors[rank_] == 0) return;
  std::optional<int64_t>& non_finite = scratch_of(chunk).non_finite;
  for (int owner = 0; owner < size_; ++owner) {
    const Slice slice = collective.slice(owner, chunk);
    collective.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      // Our own slice is only checked, which also fetches it for the reduce.
      std::byte* to = owner == rank_ ? nullptr : slot(rank_, chunk) + slice.slot_offset + offset;
      if (!reduction.checks_finite) {
        if (to != nullptr) std::memcpy(to, span.data, span.bytes);
      } else if (!kernels_.copy_finite(reduction.number, span.data, to, span.bytes) &&
                 !non_finite) {
        non_finite = span.tag;
      }
    });
  }
}

void ShmAlgorithm::reduce(uint64_t chunk) {
  const Queued& collective = collective_of(chunk);
  if (!collective.reduction) return;
  const Slice slice = collective.slice(rank_, chunk);
  collective.source.visit(slice.start, slice.bytes, [&](const Span& source, size_t outer) {
    collective.target.visit(slice.start + outer, source.bytes, [&](const Span& to, size_t inner) {
      combine(collective, chunk, source.part(inner, to.bytes).data,
              slice.slot_offset + outer + inner, to);
    });
  });
}

void ShmAlgorithm::combine(const Queued& collective, uint64_t chunk, const std::byte* mine,
                           size_t slot_offset, const Span& target) {
  const ReduceSpec& reduction = collective.reduction.value();
  std::vector<Term>& terms = scratch_of(chunk).terms;
  terms.clear();
  for (int rank = 0; rank < size_; ++rank) {
    if (const double factor = reduction.weights.factors[rank]; factor != 0) {
      terms.push_back({rank == rank_ ? mine : slot(rank, chunk) + slot_offset, factor});
    }
  }
  std::byte* shared = slot(next_after(rank_), chunk) + slot_offset;
  const bool has_target = target.data != nullptr;
  kernels_.combine({reduction.number, reduction.op, terms.data(), terms.size(),
                    reduction.weights.divisor, has_target ? target.data : shared,
                    has_target && !collective.is_reduce_scatter ? shared : nullptr, target.bytes});
}

void ShmAlgorithm::collect(uint64_t chunk) {
  const Queued& collective = queue_.front();
  for (int owner = 0; owner < size_; ++owner) {
    if (owner == rank_ && collective.reduction) continue;
    const Slice slice = collective.slice(owner, chunk);
    const int keeper = collective.reduction ? next_after(owner) : owner;
    const std::byte* result = slot(keeper, chunk) + slice.slot_offset;
    collective.target.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      if (span.data != nullptr) std::memcpy(span.data, result + offset, span.bytes);
    });
  }
}

}  // namespace instep
