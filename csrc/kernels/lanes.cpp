// The kernels, written once on the compiler's vector types. CMake compiles this file for each
// vector level, naming the result through INSTEP_LEVEL_SYMBOL and INSTEP_LEVEL_NAME.
#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace instep {
namespace {

// Combines kVectors registers, which `read` fetches from a term's data, and hands each to `write`.
template <typename Format, size_t kVectors, typename Read, typename Write>
void combine_block(const Term* terms, size_t count, double divisor, Read read, Write write) {
  using Scalar = typename Format::Scalar;
  typename Format::Wide sum[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    sum[v] = Format::widen(read(terms[0].data, v)) * static_cast<Scalar>(terms[0].factor);
  }
  for (size_t t = 1; t < count; ++t) {
    const auto factor = static_cast<Scalar>(terms[t].factor);
    for (size_t v = 0; v < kVectors; ++v) sum[v] += Format::widen(read(terms[t].data, v)) * factor;
  }
  if (divisor != 1) {
    for (size_t v = 0; v < kVectors; ++v) sum[v] /= static_cast<Scalar>(divisor);
  }
  for (size_t v = 0; v < kVectors; ++v) write(v, Format::round(sum[v]));
}

template <typename Format>
void combine_as(const Term* terms, size_t count, double divisor, std::byte* out, std::byte* also,
                size_t bytes) {
  using Stored = typename Format::Stored;
  constexpr size_t kStep = sizeof(Stored);
  constexpr size_t kUnroll = 4;
  size_t at = 0;
  const auto read = [&](const std::byte* data, size_t v) {
    return load<Stored>(data + at + (v * kStep));
  };
  const auto write = [&](size_t v, Stored value) {
    store(out + at + (v * kStep), value);
    if (also != nullptr) store(also + at + (v * kStep), value);
  };
  for (; at + (kUnroll * kStep) <= bytes; at += kUnroll * kStep) {
    combine_block<Format, kUnroll>(terms, count, divisor, read, write);
  }
  for (; at + kStep <= bytes; at += kStep) {
    combine_block<Format, 1>(terms, count, divisor, read, write);
  }
  if (at == bytes) return;
  const auto read_rest = [&](const std::byte* data, size_t) {
    Stored value{};
    __builtin_memcpy(&value, data + at, bytes - at);
    return value;
  };
  const auto write_rest = [&](size_t, Stored value) {
    __builtin_memcpy(out + at, &value, bytes - at);
    if (also != nullptr) __builtin_memcpy(also + at, &value, bytes - at);
  };
  combine_block<Format, 1>(terms, count, divisor, read_rest, write_rest);
}

void combine(Number number, const Term* terms, size_t count, double divisor, std::byte* out,
             std::byte* also, size_t bytes) {
  switch (number) {
    case Number::kFloat32:
      return combine_as<Float32>(terms, count, divisor, out, also, bytes);
    case Number::kFloat64:
      return combine_as<Float64>(terms, count, divisor, out, also, bytes);
    case Number::kFloat16:
      return combine_as<Float16>(terms, count, divisor, out, also, bytes);
    case Number::kBFloat16:
      return combine_as<BFloat16>(terms, count, divisor, out, also, bytes);
  }
}

// The exponent bits of all the numbers in a 64-bit word.
uint64_t exponents_of(Number number) {
  switch (number) {
    case Number::kFloat32:
      return 0x7f8000007f800000;
    case Number::kFloat64:
      return 0x7ff0000000000000;
    case Number::kFloat16:
      return 0x7c007c007c007c00;
    case Number::kBFloat16:
      return 0x7f807f807f807f80;
  }
  __builtin_unreachable();
}

// A number is not finite when its exponent is all ones, which is when adding one to the exponent
// carries into the sign bit. So one integer loop serves every format.
bool copy_finite(Number number, const std::byte* from, std::byte* to, size_t bytes) {
  const uint64_t exponents = exponents_of(number);
  const uint64_t ones = exponents & ~(exponents << 1);
  LongWords carried{};
  size_t at = 0;
#pragma GCC unroll 4
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    const auto words = load<LongWords>(from + at);
    carried |= (words & exponents) + ones;
    if (to != nullptr) store(to + at, words);
  }
  if (at < bytes) {
    LongWords words{};
    __builtin_memcpy(&words, from + at, bytes - at);
    carried |= (words & exponents) + ones;
    if (to != nullptr) __builtin_memcpy(to + at, &words, bytes - at);
  }
  uint64_t any = 0;
  for (size_t lane = 0; lane < kVectorBytes / sizeof(uint64_t); ++lane) any |= carried[lane];
  return (any & ~exponents) == 0;
}

}  // namespace

extern const Kernels INSTEP_LEVEL_SYMBOL = {INSTEP_LEVEL_NAME, combine, copy_finite};

}  // namespace instep
