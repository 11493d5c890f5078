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

ShmShape ShmShape::for_ranks(int size) {
  // Two ranks run side by side and do best while a chunk stays in the L2 cache. More ranks may
  // share cores, where each hand-over costs a context switch, so they take larger chunks.
  return size <= 2 ? ShmShape{256 * kKiB, 2} : ShmShape{512 * kKiB, 2};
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
      kernels_(kernels()) {}

ShmAlgorithm::ChunkCounts& ShmAlgorithm::counts_of(int rank) const {
  return reinterpret_cast<ChunkCounts*>(memory_.get() + sizeof(FutexEvent))[rank];
}

std::byte* ShmAlgorithm::slot(int rank, uint64_t chunk) const {
  std::byte* slots = memory_.get() + sizeof(FutexEvent) + (sizeof(ChunkCounts) * size_);
  return slots + (((shape_.slots * rank) + (chunk % shape_.slots)) * slot_bytes(size_, shape_));
}

bool ShmAlgorithm::all_reached(std::atomic<uint64_t> ChunkCounts::* move, uint64_t count) const {
  for (int rank = 0; rank < size_; ++rank) {
    // Acquires what that rank wrote to its slot, or the end of its reading of ours.
    if (rank != rank_ && (counts_of(rank).*move).load() < count) return false;
  }
  return true;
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

bool ShmAlgorithm::can_stage() const {
  if (staged_ == pushed_ || staged_ - collected_ == shape_.slots) return false;
  return staged_ < shape_.slots || all_reached(&ChunkCounts::collected, staged_ - shape_.slots + 1);
}

bool ShmAlgorithm::can_reduce() const {
  return reduced_ < staged_ && all_reached(&ChunkCounts::staged, reduced_ + 1);
}

bool ShmAlgorithm::can_collect() const {
  if (collected_ == reduced_) return false;
  const Queued& oldest = queue_.front();
  return !oldest.reduction || oldest.is_reduce_scatter ||
         all_reached(&ChunkCounts::reduced, collected_ + 1);
}

bool ShmAlgorithm::advance() {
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

void ShmAlgorithm::stage() {
  const Queued& collective = collective_of(staged_);
  if (collective.reduction) {
    stage_terms(collective, *collective.reduction);
  } else {
    const Slice slice = collective.slice(rank_, staged_);
    std::byte* staged = slot(rank_, staged_) + slice.slot_offset;
    collective.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      std::memcpy(staged + offset, span.data, span.bytes);
    });
  }
  publish(&ChunkCounts::staged, ++staged_);
}

void ShmAlgorithm::stage_terms(const Queued& collective, const ReduceSpec& reduction) {
  if (reduction.weights.factors[rank_] == 0) return;
  for (int owner = 0; owner < size_; ++owner) {
    const Slice slice = collective.slice(owner, staged_);
    collective.source.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      // Our own slice is only checked, which also fetches it for the reduce.
      std::byte* to = owner == rank_ ? nullptr : slot(rank_, staged_) + slice.slot_offset + offset;
      if (!reduction.checks_finite) {
        if (to != nullptr) std::memcpy(to, span.data, span.bytes);
      } else if (!kernels_.copy_finite(reduction.number, span.data, to, span.bytes) &&
                 !non_finite_) {
        non_finite_ = span.tag;
      }
    });
  }
}

void ShmAlgorithm::reduce() {
  const Queued& collective = collective_of(reduced_);
  if (const std::optional<ReduceSpec>& reduction = collective.reduction) {
    const Slice slice = collective.slice(rank_, reduced_);
    collective.source.visit(slice.start, slice.bytes, [&](const Span& source, size_t outer) {
      collective.target.visit(slice.start + outer, source.bytes, [&](const Span& to, size_t inner) {
        combine(reduction.value(), source.part(inner, to.bytes).data,
                slice.slot_offset + outer + inner, to, !collective.is_reduce_scatter);
      });
    });
  }
  publish(&ChunkCounts::reduced, ++reduced_);
}

void ShmAlgorithm::combine(const ReduceSpec& reduction, const std::byte* mine, size_t slot_offset,
                           const Span& target, bool is_wanted_by_others) {
  terms_.clear();
  for (int rank = 0; rank < size_; ++rank) {
    if (const double factor = reduction.weights.factors[rank]; factor != 0) {
      terms_.push_back({rank == rank_ ? mine : slot(rank, reduced_) + slot_offset, factor});
    }
  }
  std::byte* shared = slot(next_after(rank_), reduced_) + slot_offset;
  const bool has_target = target.data != nullptr;
  kernels_.combine({reduction.number, reduction.op, terms_.data(), terms_.size(),
                    reduction.weights.divisor, has_target ? target.data : shared,
                    has_target && is_wanted_by_others ? shared : nullptr, target.bytes});
}

void ShmAlgorithm::collect() {
  const Queued& collective = queue_.front();
  for (int owner = 0; owner < size_; ++owner) {
    if (owner == rank_ && collective.reduction) continue;
    const Slice slice = collective.slice(owner, collected_);
    const int keeper = collective.reduction ? next_after(owner) : owner;
    const std::byte* result = slot(keeper, collected_) + slice.slot_offset;
    collective.target.visit(slice.start, slice.bytes, [&](const Span& span, size_t offset) {
      if (span.data != nullptr) std::memcpy(span.data, result + offset, span.bytes);
    });
  }
  publish(&ChunkCounts::collected, ++collected_);
  if (collected_ == collective.end_chunk) queue_.pop_front();
}

}  // namespace instep
