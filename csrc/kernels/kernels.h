// Arithmetic on raw host memory. Pointers need no alignment. Every vector level gives the same
// bits, apart from the payload of a NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace instep {

enum class Number : uint8_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

struct Term {
  const std::byte* data;
  double factor;
};

struct Kernels {
  const char* name;

  // out = (the terms, times their factors, added in order) / divisor, over `bytes` bytes and at
  // least one term. 16-bit numbers are accumulated in float32 and rounded once. `out` may be one of
  // the terms. `also`, unless null, receives a copy of the result.
  void (*combine)(Number number, const Term* terms, size_t count, double divisor, std::byte* out,
                  std::byte* also, size_t bytes);

  // Says whether every number in `from` is finite, and copies them to `to` unless it is null.
  bool (*copy_finite)(Number number, const std::byte* from, std::byte* to, size_t bytes);
};

// The levels that this processor runs, fastest first; the last is the portable one.
const std::vector<const Kernels*>& available_kernels();

inline const Kernels& kernels() {
  return *available_kernels().front();
}

}  // namespace instep
