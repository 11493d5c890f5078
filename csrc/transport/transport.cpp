#include "transport/transport.h"

#include <algorithm>
#include <array>

namespace instep {
namespace {

// In the order of Number.
constexpr std::array kDtypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kByte,
                             at::kChar,  at::kShort,  at::kInt,  at::kLong};

}  // namespace

void Transports::poll() const {
  accelerator->poll();
  cpu->poll();
}

void Transports::read_all(Waiter& waiter) const {
  accelerator->read_all(waiter);  // first, since a peer's host may be waiting for its device
  cpu->read_all(waiter);
}

std::optional<int64_t> Transports::take_non_finite() const {
  const auto earlier = accelerator->take_non_finite();
  const auto latest = cpu->take_non_finite();
  return earlier ? earlier : latest;
}

bool Transports::abandon() const {
  const bool is_settled = accelerator->abandon();
  return cpu->abandon() && is_settled;
}

std::optional<Number> number_of(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, c10::toRealValueType(dtype));
  if (found == kDtypes.end()) return std::nullopt;
  return static_cast<Number>(found - kDtypes.begin());
}

at::ScalarType dtype_of(Number number) {
  return kDtypes.at(static_cast<size_t>(number));
}

}  // namespace instep
