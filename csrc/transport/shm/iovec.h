#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace instep {

struct Span {
  std::byte* data = nullptr;  // null for a gap: bytes that this rank neither has nor wants
  size_t bytes = 0;
  int64_t tag = -1;  // names the span if it turns out not to be finite

  Span part(size_t start, size_t length) const {
    return {data != nullptr ? data + start : nullptr, length, tag};
  }
};

// Scattered memory, addressed as if its spans lay end to end.
class IoVec {
 public:
  size_t bytes() const { return entries_.empty() ? 0 : entries_.back().end; }
  void reserve(size_t spans) { entries_.reserve(spans); }

  void append(const Span& span) {
    if (span.bytes > 0) entries_.push_back({span, bytes() + span.bytes});
  }

  // Calls visit(span, offset from `start`) on each piece of the range, in order.
  template <typename Visit>
  void visit(size_t start, size_t length, Visit visit) const {
    auto entry = std::ranges::upper_bound(entries_, start, {}, &Entry::end);
    for (size_t done = 0; done < length; ++entry) {
      const size_t left = entry->end - (start + done);
      const size_t taken = std::min(left, length - done);
      visit(entry->span.part(entry->span.bytes - left, taken), done);
      done += taken;
    }
  }

  // Appends that range of `other`.
  void append(const IoVec& other, size_t start, size_t length) {
    other.visit(start, length, [&](const Span& span, size_t) { append(span); });
  }

  IoVec part(size_t start, size_t length) const {
    IoVec result;
    result.append(*this, start, length);
    return result;
  }

  // `span` at `start`, in an IoVec of `length` bytes that is otherwise a gap.
  static IoVec around(const Span& span, size_t start, size_t length) {
    IoVec result;
    result.append({.bytes = start});
    result.append(span);
    result.append({.bytes = length - start - span.bytes});
    return result;
  }

 private:
  struct Entry {
    Span span;
    size_t end;
  };
  std::vector<Entry> entries_;
};

}  // namespace instep
