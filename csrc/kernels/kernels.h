// Arithmetic on raw host memory. Pointers need no alignment. Every vector level gives the same
// bits, apart from the payload of a NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace instep {

enum class Number : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

// The last three are for integers only. Integers wrap around, and a NaN wins kMin and kMax.
enum class Op : uint8_t { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct Term {
  const std::byte* data;
  double factor;
};

// out = the terms, combined in order, over `bytes` bytes; zeros if there are none. A sum of
// floating-point numbers multiplies each term by its factor, and divides the whole by `divisor`.
// 16-bit floats are accumulated in float32 and rounded once. `out` may be one of the terms.
struct Combination {
  Number number;
  Op op;
  const Term* terms;
  size_t count;
  double divisor;
  std::byte* out;
  std::byte* also;  // unless null, receives a copy of the result
  size_t bytes;
};

struct Kernels {
  const char* name;

  void (*combine)(const Combination& job);

  // Says whether every floating-point number in `from` is finite, and copies them to `to` unless it
  // is null.
  bool (*copy_finite)(Number number, const std::byte* from, std::byte* to, size_t bytes);
};

// The levels that this processor runs, fastest first; the last is the portable one.
const std::vector<const Kernels*>& available_kernels();

inline const Kernels& kernels() {
  return *available_kernels().front();
}

}  // namespace instep
