// How each kind of number is widened to, and rounded from, one vector register. Only lanes.cpp
// includes this. The vector width follows the compiler flags of the level being built.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Everything has internal linkage: the linker must never pick one level's copy for another's.
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#ifdef __AVX512F__
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using LongWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <typename V>
V load(const std::byte* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
void store(std::byte* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename S, typename V>
struct Native {
  using Scalar = S;
  using Wide = V;
  using Stored = V;
  static V widen(V stored) { return stored; }
  static V round(V wide) { return wide; }
};
using Float32 = Native<float, Floats>;
using Float64 = Native<double, Doubles>;

template <typename S>
struct VectorOf {
  typedef S Type __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using): GCC
};
template <typename S>
using Integer = Native<S, typename VectorOf<S>::Type>;

struct SixteenBits {
  using Scalar = float;
  using Wide = Floats;
  using Stored = HalfWords;
};

struct BFloat16 : SixteenBits {
  static Floats widen(HalfWords stored) {
    return bits_as<Floats>(__builtin_convertvector(stored, Words) << 16);
  }
  static HalfWords round(Floats wide) {
    const auto bits = bits_as<Words>(wide);
    const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const Words result = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even;
    return __builtin_convertvector(result, HalfWords);
  }
};

struct Float16 : SixteenBits {
#ifdef __AVX512F__
  static Floats widen(HalfWords stored) {
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
  }
  static HalfWords round(Floats wide) {
    return bits_as<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static Floats widen(HalfWords stored) { return _mm256_cvtph_ps(bits_as<__m128i>(stored)); }
  static HalfWords round(Floats wide) {
    return bits_as<HalfWords>(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  // The exponent biases are 15 and 127. A subnormal float16 counts units of 2^-24, which is also
  // the last place of a float32 between 0.5 and 1: adding 0.5 moves between the two exactly.
  static constexpr uint32_t kRebias = (127U - 15U) << 23;
  static constexpr uint32_t kOneHalf = 0x3f000000;

  static Floats widen(HalfWords stored) {
    const Words bits = __builtin_convertvector(stored, Words);
    const Words size = bits & 0x7fff;
    const auto subnormal = bits_as<Words>(bits_as<Floats>(size | kOneHalf) - 0.5F);
    Words result = size < 0x0400 ? subnormal : (size << 13) + kRebias;
    result = size >= 0x7c00 ? (size << 13) | 0x7f800000 : result;
    return bits_as<Floats>(result | ((bits & 0x8000) << 16));
  }
  static HalfWords round(Floats wide) {
    const auto bits = bits_as<Words>(wide);
    const Words size = bits & 0x7fffffff;
    const Words subnormal = bits_as<Words>(bits_as<Floats>(size) + 0.5F) - kOneHalf;
    const Words normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    Words result = size < 0x38800000 ? subnormal : normal;  // below 2^-14
    result = size >= 0x47800000 ? 0x7c00 : result;          // 2^16 and up
    result = size > 0x7f800000 ? 0x7e00 : result;           // NaN
    return __builtin_convertvector(result | ((bits >> 16) & 0x8000), HalfWords);
  }
#endif
};

}  // namespace
