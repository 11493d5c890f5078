// The kernels, written once on the compiler's vector types. CMake compiles this file for each
// vector level, naming the result through INSTEP_LEVEL_SYMBOL and INSTEP_LEVEL_NAME.
#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace instep {
namespace {

template <typename Scalar>
struct WeightedSum {
  auto weigh(auto value, const Term& term) const {
    return value * static_cast<Scalar>(term.factor);
  }
  auto join(auto a, auto b) const { return a + b; }
  auto close(auto sum) const { return divisor == 1 ? sum : sum / divisor; }

  Scalar divisor;
};

template <typename Join>
struct Fold {
  auto weigh(auto value, const Term&) const { return value; }
  auto close(auto result) const { return result; }

  Join join;
};

// Combines kVectors registers, which `read` fetches from a term's data, and hands each to `write`.
template <typename Format, size_t kVectors>
void combine_block(const Combination& job, auto rule, auto read, auto write) {
  typename Format::Wide result[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    result[v] = rule.weigh(Format::widen(read(job.terms[0].data, v)), job.terms[0]);
  }
  for (size_t t = 1; t < job.count; ++t) {
    const Term term = job.terms[t];
    for (size_t v = 0; v < kVectors; ++v) {
      result[v] = rule.join(result[v], rule.weigh(Format::widen(read(term.data, v)), term));
    }
  }
  for (size_t v = 0; v < kVectors; ++v) write(v, Format::round(rule.close(result[v])));
}

// `job` is a copy, which the compiler knows that no store can change.
template <typename Format>
void sweep(const Combination job, auto rule) {
  using Stored = Format::Stored;
  constexpr size_t kStep = sizeof(Stored);
  constexpr size_t kUnroll = 4;
  size_t at = 0;
  const auto read = [&](const std::byte* data, size_t v) {
    return load<Stored>(data + at + (v * kStep));
  };
  const auto write = [&](size_t v, Stored value) {
    store(job.out + at + (v * kStep), value);
    if (job.also != nullptr) store(job.also + at + (v * kStep), value);
  };
  for (; at + (kUnroll * kStep) <= job.bytes; at += kUnroll * kStep) {
    combine_block<Format, kUnroll>(job, rule, read, write);
  }
  for (; at + kStep <= job.bytes; at += kStep) combine_block<Format, 1>(job, rule, read, write);
  const size_t rest = job.bytes - at;
  if (rest == 0) return;
  const auto read_rest = [&](const std::byte* data, size_t) {
    Stored value{};
    __builtin_memcpy(&value, data + at, rest);
    return value;
  };
  const auto write_rest = [&](size_t, Stored value) {
    __builtin_memcpy(job.out + at, &value, rest);
    if (job.also != nullptr) __builtin_memcpy(job.also + at, &value, rest);
  };
  combine_block<Format, 1>(job, rule, read_rest, write_rest);
}

template <typename Format, typename Join>
void fold(const Combination& job, Join join) {
  sweep<Format>(job, Fold<Join>{join});
}

// NOLINTBEGIN(misc-redundant-expression): a != a finds a NaN
template <typename Format>
void pick_extreme(const Combination& job) {
  if (job.op == Op::kMin)
    return fold<Format>(job, [](auto a, auto b) { return ((a < b) | (a != a)) ? a : b; });
  fold<Format>(job, [](auto a, auto b) { return ((a > b) | (a != a)) ? a : b; });
}
// NOLINTEND(misc-redundant-expression)

template <typename Format>
void combine_floats(const Combination& job) {
  using Scalar = Format::Scalar;
  if (job.op == Op::kSum)
    return sweep<Format>(job, WeightedSum<Scalar>{static_cast<Scalar>(job.divisor)});
  if (job.op == Op::kProduct) return fold<Format>(job, [](auto a, auto b) { return a * b; });
  pick_extreme<Format>(job);
}

// Only comparisons need the sign, and unsigned arithmetic may wrap.
template <typename Signed, typename Unsigned>
void combine_integers(const Combination& job) {
  switch (job.op) {
    case Op::kSum:
      return fold<Integer<Unsigned>>(job, [](auto a, auto b) { return a + b; });
    case Op::kProduct:
      return fold<Integer<Unsigned>>(job, [](auto a, auto b) { return a * b; });
    case Op::kMin:
    case Op::kMax:
      return pick_extreme<Integer<Signed>>(job);
    case Op::kAnd:
      return fold<Integer<uint8_t>>(job, [](auto a, auto b) { return a & b; });
    case Op::kOr:
      return fold<Integer<uint8_t>>(job, [](auto a, auto b) { return a | b; });
    case Op::kXor:
      return fold<Integer<uint8_t>>(job, [](auto a, auto b) { return a ^ b; });
  }
}

void combine(const Combination& job) {
  if (job.count == 0) {
    __builtin_memset(job.out, 0, job.bytes);
    if (job.also != nullptr) __builtin_memset(job.also, 0, job.bytes);
    return;
  }
  switch (job.number) {
    case Number::kFloat32:
      return combine_floats<Float32>(job);
    case Number::kFloat64:
      return combine_floats<Float64>(job);
    case Number::kFloat16:
      return combine_floats<Float16>(job);
    case Number::kBFloat16:
      return combine_floats<BFloat16>(job);
    case Number::kUInt8:
      return combine_integers<uint8_t, uint8_t>(job);
    case Number::kInt8:
      return combine_integers<int8_t, uint8_t>(job);
    case Number::kInt16:
      return combine_integers<int16_t, uint16_t>(job);
    case Number::kInt32:
      return combine_integers<int32_t, uint32_t>(job);
    case Number::kInt64:
      return combine_integers<int64_t, uint64_t>(job);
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
    default:
      return 0;
  }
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
