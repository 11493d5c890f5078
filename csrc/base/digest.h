#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace instep {

// A fast 64-bit checksum, the same on every little-endian host. A change confined to one aligned
// 8-byte word always changes it. It guards against accidents, not adversaries.
uint64_t digest_bytes(std::span<const std::byte> bytes, uint64_t seed = 0);

template <typename Contiguous>
uint64_t digest_of(const Contiguous& values, uint64_t seed = 0) {
  return digest_bytes(std::as_bytes(std::span(values)), seed);
}

// Folds `word` into `state`. For a fixed value of either, it is a bijection in the other.
inline uint64_t mix(uint64_t state, uint64_t word) {
  const uint64_t product = (state ^ word) * 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  return product ^ (product >> 29);
}

}  // namespace instep
