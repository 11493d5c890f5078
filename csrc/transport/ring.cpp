#include "transport/ring.h"

#include <algorithm>
#include <cstring>

namespace instep {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kSliceUnit = 64;  // no cache line, and so no number, is split between two owners

size_t divide_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit;
}

}  // namespace

// One chunk of an exchange. Offsets count from the chunk's start, in the data and in a slot alike.
class Ring::Chunk {
 public:
  Chunk(const Queued& of, size_t start, size_t bytes, int size)
      : exchange(of),
        start_(start),
        bytes_(bytes),
        slice_bytes_(divide_up(bytes, kSliceUnit * size) * kSliceUnit) {}

  // Calls visit(span, data, offset, bytes) on each run of memory in the slices [first, last).
  template <typename Visit>
  void for_slices(int first, int last, Visit visit) const {
    size_t at = start_ + std::min(bytes_, slice_bytes_ * first);
    const size_t end = start_ + std::min(bytes_, slice_bytes_ * last);
    size_t index = std::ranges::upper_bound(exchange.ends, at) - exchange.ends.begin();
    for (; at < end; ++index) {
      const Span& span = exchange.spans[index];
      const size_t span_end = exchange.ends[index];
      const size_t bytes = std::min(end, span_end) - at;
      visit(span, span.data + span.bytes - (span_end - at), at - start_, bytes);
      at += bytes;
    }
  }

  const Queued& exchange;

 private:
  const size_t start_;
  const size_t bytes_;
  const size_t slice_bytes_;
};

RingShape RingShape::for_ranks(int size) {
  // Two ranks run side by side and do best while a chunk stays in the L2 cache. More ranks may
  // share cores, where each hand-over costs a context switch, so they take larger chunks.
  return size <= 2 ? RingShape{128 * kKiB, 4} : RingShape{512 * kKiB, 2};
}

size_t Ring::bytes_for(int size, RingShape shape) {
  return sizeof(Bell) + ((sizeof(Progress) + (shape.chunk_bytes * shape.slots)) * size);
}

Ring::Ring(std::shared_ptr<std::byte> memory, int rank, int size, RingShape shape)
    : memory_(std::move(memory)), rank_(rank), size_(size), shape_(shape), kernels_(kernels()) {}

Bell& Ring::bell() const {
  return *reinterpret_cast<Bell*>(memory_.get());
}

Ring::Progress& Ring::progress(int rank) const {
  return reinterpret_cast<Progress*>(memory_.get() + sizeof(Bell))[rank];
}

std::byte* Ring::slot(int rank, uint64_t chunk) const {
  std::byte* slots = memory_.get() + sizeof(Bell) + (sizeof(Progress) * size_);
  return slots + (((shape_.slots * rank) + (chunk % shape_.slots)) * shape_.chunk_bytes);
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
  bell().ring();
}

void Ring::push(Exchange exchange) {
  std::erase_if(exchange.spans, [](const Span& span) { return span.bytes == 0; });
  if (exchange.spans.empty()) return;
  std::vector<size_t> ends;
  ends.reserve(exchange.spans.size());
  size_t bytes = 0;
  for (const Span& span : exchange.spans) ends.push_back(bytes += span.bytes);
  const uint64_t first = pushed_;
  pushed_ += divide_up(bytes, shape_.chunk_bytes);
  queue_.push_back({std::move(exchange), std::move(ends), first, pushed_});
}

void Ring::forget() {
  queue_.clear();
  pushed_ = staged_ = reduced_ = collected_;
}

Ring::Chunk Ring::chunk_at(uint64_t number) const {
  const Queued& exchange =
      *std::ranges::find_if(queue_, [&](const Queued& q) { return number < q.end_chunk; });
  const size_t start = (number - exchange.first_chunk) * shape_.chunk_bytes;
  return {exchange, start, std::min(shape_.chunk_bytes, exchange.ends.back() - start), size_};
}

bool Ring::can_stage() const {
  if (staged_ == pushed_ || staged_ - collected_ == shape_.slots) return false;
  return staged_ < shape_.slots || all_reached(&Progress::collected, staged_ - shape_.slots + 1);
}

bool Ring::can_reduce() const {
  return reduced_ < staged_ && all_reached(&Progress::staged, reduced_ + 1);
}

bool Ring::can_collect() const {
  return collected_ < reduced_ && all_reached(&Progress::reduced, collected_ + 1);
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
  const Chunk chunk = chunk_at(staged_);
  const Exchange& exchange = chunk.exchange;
  std::byte* mine = slot(rank_, staged_);
  if (exchange.root == rank_) {
    chunk.for_slices(0, size_, [&](const Span&, std::byte* data, size_t offset, size_t bytes) {
      std::memcpy(mine + offset, data, bytes);
    });
  } else if (!exchange.root && exchange.shares.factors[rank_] != 0) {
    for (int owner = 0; owner < size_; ++owner) {
      // Our own slice is only checked, which also fetches it for the reduce.
      chunk.for_slices(owner, owner + 1,
                       [&](const Span& span, std::byte* data, size_t offset, size_t bytes) {
                         std::byte* to = owner == rank_ ? nullptr : mine + offset;
                         if (!kernels_.copy_finite(exchange.number, data, to, bytes) && !suspect_) {
                           suspect_ = span.tag;
                         }
                       });
    }
  }
  publish(&Progress::staged, ++staged_);
}

void Ring::reduce() {
  const Chunk chunk = chunk_at(reduced_);
  const Exchange& exchange = chunk.exchange;
  const auto combine = [&](const Span&, std::byte* data, size_t offset, size_t bytes) {
    terms_.clear();
    for (int rank = 0; rank < size_; ++rank) {
      // A rank that does not count is left out, not multiplied by 0: its data may be NaN.
      if (const double factor = exchange.shares.factors[rank]; factor != 0) {
        terms_.push_back({rank == rank_ ? data : slot(rank, reduced_) + offset, factor});
      }
    }
    kernels_.combine(exchange.number, terms_.data(), terms_.size(), exchange.shares.divisor, data,
                     slot(rank_, reduced_) + offset, bytes);
  };
  if (!exchange.root) chunk.for_slices(rank_, rank_ + 1, combine);
  publish(&Progress::reduced, ++reduced_);
}

void Ring::collect() {
  const Chunk chunk = chunk_at(collected_);
  for (int owner = 0; owner < size_; ++owner) {
    const int source = chunk.exchange.root.value_or(owner);
    if (source == rank_) continue;
    const std::byte* theirs = slot(source, collected_);
    chunk.for_slices(owner, owner + 1,
                     [&](const Span&, std::byte* data, size_t offset, size_t bytes) {
                       std::memcpy(data, theirs + offset, bytes);
                     });
  }
  publish(&Progress::collected, ++collected_);
  if (collected_ == queue_.front().end_chunk) queue_.pop_front();
}

}  // namespace instep
