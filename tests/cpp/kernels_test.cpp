#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "base/digest.h"

namespace instep {
namespace {

using Bytes = std::vector<std::byte>;

// A format's bits by the book, with none of the kernels' tricks.
struct Format {
  Number number;
  int exponent_bits;
  int fraction_bits;

  size_t width() const { return (1 + exponent_bits + fraction_bits) / 8; }
  uint64_t infinity() const { return ((1ULL << exponent_bits) - 1) << fraction_bits; }
  uint64_t sign() const { return 1ULL << (exponent_bits + fraction_bits); }

  double value(uint64_t bits) const {
    const uint64_t size = bits & (sign() - 1);
    const auto exponent = static_cast<int>(size >> fraction_bits);
    const uint64_t one = 1ULL << fraction_bits;
    const uint64_t digits = (size & (one - 1)) + (exponent > 0 ? one : 0);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double result =
        std::ldexp(static_cast<double>(digits), std::max(exponent, 1) - bias - fraction_bits);
    return (bits & sign()) != 0 ? -result : result;
  }

  // To nearest, ties to even, by searching the ordered bit patterns.
  uint64_t round(double exact) const {
    const double size = std::abs(exact);
    uint64_t below = 0;
    for (uint64_t step = sign() >> 1; step > 0; step >>= 1) {
      if (below + step < infinity() && value(below + step) <= size) below += step;
    }
    const double excess = (size - value(below)) - (value(below + 1) - size);
    if (excess > 0 || (excess == 0 && below % 2 == 1)) ++below;
    return below | (std::signbit(exact) ? sign() : 0);
  }

  uint64_t get(const std::byte* data, size_t index) const {
    uint64_t bits = 0;
    std::memcpy(&bits, data + (index * width()), width());
    return bits;
  }
  void set(std::byte* data, size_t index, uint64_t bits) const {
    std::memcpy(data + (index * width()), &bits, width());
  }
};

constexpr Format kHalf{Number::kFloat16, 5, 10};
constexpr Format kBrain{Number::kBFloat16, 8, 7};
constexpr std::array kFormats{Format{Number::kFloat32, 8, 23}, Format{Number::kFloat64, 11, 52},
                              kHalf, kBrain};

template <typename Accumulator>
double expected_mean(const Format& format, const std::vector<Term>& terms, double divisor,
                     size_t index) {
  Accumulator sum = -0.0;
  for (const Term& term : terms) {
    const volatile Accumulator product =  // volatile, so that it is not fused with the addition
        static_cast<Accumulator>(format.value(format.get(term.data, index))) *
        static_cast<Accumulator>(term.factor);
    sum += product;
  }
  return sum / static_cast<Accumulator>(divisor);
}

class EveryLevel : public testing::TestWithParam<const Kernels*> {
 protected:
  static void check_combine(const Format& format, unsigned seed) {
    std::mt19937 random(seed);
    std::normal_distribution<double> normal;
    const size_t count = random() % 300;
    const size_t bytes = count * format.width();
    // One byte in, so that nothing is aligned; and no slack, so that a sanitizer sees an overrun.
    std::vector<Bytes> inputs(1 + (random() % 5), Bytes(1 + bytes));
    std::vector<Term> terms;
    for (Bytes& input : inputs) {
      for (size_t i = 0; i < count; ++i) {
        format.set(input.data() + 1, i, format.round(normal(random)));
      }
      terms.push_back({input.data() + 1, std::abs(normal(random))});
    }
    const double divisor = seed % 2 == 0 ? 1 : 0.75;
    Bytes expected(bytes);
    for (size_t i = 0; i < count; ++i) {
      const auto mean = format.width() == 8 ? expected_mean<double> : expected_mean<float>;
      format.set(expected.data(), i, format.round(mean(format, terms, divisor, i)));
    }
    Bytes also(bytes);
    GetParam()->combine({format.number, Op::kSum, terms.data(), terms.size(), divisor,
                         inputs.back().data() + 1, also.data(), bytes});
    EXPECT_EQ(also, expected) << "seed " << seed;
    EXPECT_EQ(Bytes(inputs.back().begin() + 1, inputs.back().end()), expected) << "seed " << seed;
  }
};

TEST_P(EveryLevel, CombinesInOrderAndRoundsOnce) {
  for (const Format& format : kFormats) {
    for (unsigned seed = 0; seed < 30; ++seed) check_combine(format, seed);
  }
}

TEST_P(EveryLevel, RoundsEverySixteenBitNumberToNearestEven) {
  for (const Format& format : {kHalf, kBrain}) {
    Bytes all(size_t{2} << 16);
    for (size_t bits = 0; bits < 1 << 16; ++bits) format.set(all.data(), bits, bits);
    for (const double factor : {0.5, 1.5}) {  // into the subnormals, and over the top
      const std::vector<Term> terms{{all.data(), factor}};
      Bytes out(all.size());
      GetParam()->combine(
          {format.number, Op::kSum, terms.data(), 1, 1, out.data(), nullptr, all.size()});
      for (size_t bits = 0; bits < 1 << 16; ++bits) {
        const uint64_t size = bits & 0x7fff;
        const uint64_t got = format.get(out.data(), bits);
        if (size > format.infinity()) {
          ASSERT_GT(got & 0x7fff, format.infinity()) << "a NaN stays one";
        } else if (size == format.infinity()) {
          ASSERT_EQ(got, bits);
        } else {
          ASSERT_EQ(got, format.round(expected_mean<float>(format, terms, 1, bits))) << bits;
        }
      }
    }
  }
}

TEST_P(EveryLevel, FindsOneNonFiniteNumberAnywhere) {
  constexpr size_t kCount = 171;
  for (const Format& format : kFormats) {
    Bytes data(kCount * format.width());
    const uint64_t lowest = format.sign() | (format.infinity() - 1);
    for (size_t i = 0; i < kCount; ++i) format.set(data.data(), i, lowest);
    Bytes copy(data.size());
    EXPECT_TRUE(GetParam()->copy_finite(format.number, data.data(), copy.data(), data.size()));
    EXPECT_EQ(copy, data);
    for (size_t i = 0; i < kCount; ++i) {
      format.set(data.data(), i, format.infinity() + (i % 2));
      EXPECT_FALSE(GetParam()->copy_finite(format.number, data.data(), nullptr, data.size())) << i;
      format.set(data.data(), i, lowest);
    }
  }
}

template <typename T>
void check_folds(const Kernels& level, Number number) {
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;  // may wrap
  std::vector<std::pair<Op, T (*)(T, T)>> rules{
      {Op::kSum,
       [](T a, T b) { return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b)); }},
      {Op::kProduct,
       [](T a, T b) { return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b)); }},
      {Op::kMin, [](T a, T b) { return std::min(a, b); }},
      {Op::kMax, [](T a, T b) { return std::max(a, b); }}};
  if constexpr (std::is_integral_v<T>) {
    rules.emplace_back(Op::kAnd, [](T a, T b) { return static_cast<T>(a & b); });
    rules.emplace_back(Op::kOr, [](T a, T b) { return static_cast<T>(a | b); });
    rules.emplace_back(Op::kXor, [](T a, T b) { return static_cast<T>(a ^ b); });
  }
  std::mt19937_64 random(static_cast<unsigned>(number));
  std::vector<std::vector<T>> inputs(3, std::vector<T>(333));
  std::vector<Term> terms;
  for (std::vector<T>& input : inputs) {
    for (T& value : input) value = static_cast<T>(static_cast<int64_t>(random()) >> 24);
    terms.push_back({reinterpret_cast<std::byte*>(input.data()), 1});
  }
  for (const auto& [op, rule] : rules) {
    std::vector<T> out(333);
    level.combine({number, op, terms.data(), 3, 1, reinterpret_cast<std::byte*>(out.data()),
                   nullptr, 333 * sizeof(T)});
    for (size_t i = 0; i < out.size(); ++i) {
      ASSERT_EQ(out[i], rule(rule(inputs[0][i], inputs[1][i]), inputs[2][i]));
    }
  }
}

TEST_P(EveryLevel, FoldsWithEveryOperation) {
  check_folds<float>(*GetParam(), Number::kFloat32);
  check_folds<double>(*GetParam(), Number::kFloat64);
  check_folds<uint8_t>(*GetParam(), Number::kUInt8);
  check_folds<int8_t>(*GetParam(), Number::kInt8);
  check_folds<int16_t>(*GetParam(), Number::kInt16);
  check_folds<int32_t>(*GetParam(), Number::kInt32);
  check_folds<int64_t>(*GetParam(), Number::kInt64);
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryLevel, testing::ValuesIn(available_kernels()),
                         [](const auto& level) { return level.param->name; });

TEST(Digest, ChangesWithAnyBitAndWithTheLength) {
  Bytes data(1100);
  const uint64_t original = digest_bytes(data);
  for (size_t bit = 0; bit < 8 * data.size(); ++bit) {
    data[bit / 8] ^= std::byte{1} << (bit % 8);
    ASSERT_NE(digest_bytes(data), original) << bit;
    data[bit / 8] = {};
  }
  data.pop_back();
  EXPECT_NE(digest_bytes(data), original);
}

}  // namespace
}  // namespace instep
