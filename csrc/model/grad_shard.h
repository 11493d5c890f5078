#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace instep {

// Elements of a parameter, counted in the order they lie in memory, and the rank that owns them.
struct Piece {
  int owner;
  int64_t start;
  int64_t length;
};

// What one rank keeps of a gradient that is reduced to its owners. Between steps the parameter's
// `.grad` is a stand-in, a tensor without memory that speaks for this object; the user clears the
// gradient by taking it away. Not thread safe.
class Shard {
 public:
  // `part` fills one block of memory, and is this rank's piece, which begins at `start`.
  Shard(std::vector<Piece> pieces, int64_t start, at::Tensor part)
      : pieces_(std::move(pieces)), start_(start), part_(std::move(part)) {}

  const std::vector<Piece>& pieces() const { return pieces_; }
  // The sum of the means received since the gradient was last cleared. The memory is kept from step
  // to step, because the allocator would scatter it.
  const at::Tensor& part() const { return part_; }

  // Between these two, `gradient` is an ordinary tensor: what has not been reduced yet. They nest,
  // for a parameter that two wrappers share.
  void open(at::Tensor& gradient, const at::Tensor& stand_in);
  void close(at::Tensor& gradient, const at::Tensor& stand_in, bool was_used);
  // `flat` is a whole gradient, in which this rank's piece has been averaged.
  void receive(const at::Tensor& flat);
  void clear() { has_part_ = is_wanted_ = false; }

  // What was added to the stand-in on this rank, if anything. Whole, and not yet reduced.
  at::Tensor rest;

 private:
  const std::vector<Piece> pieces_;
  const int64_t start_;
  const at::Tensor part_;

  int openings_ = 0;
  bool has_part_ = false;
  bool is_wanted_ = false;  // if not, the part is only the zeros of a parameter that nobody used
};

}  // namespace instep
