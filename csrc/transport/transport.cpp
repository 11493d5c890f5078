#include "transport/transport.h"

#include <algorithm>
#include <array>

namespace instep {
namespace {

// In the order of Number.
constexpr std::array kDtypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kByte,
                             at::kChar,  at::kShort,  at::kInt,  at::kLong};

}  // namespace

std::optional<Number> number_of(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, c10::toRealValueType(dtype));
  if (found == kDtypes.end()) return std::nullopt;
  return static_cast<Number>(found - kDtypes.begin());
}

at::ScalarType dtype_of(Number number) {
  return kDtypes.at(static_cast<size_t>(number));
}

}  // namespace instep
