#include "model/verify.h"

#include <algorithm>

namespace instep {

TensorEntry describe(const NamedTensor& named) {
  const at::Tensor& tensor = named.tensor;
  const bool is_strided = tensor.layout() == at::kStrided;
  return {.name = named.name,
          .sizes = tensor.sizes().vec(),
          .strides = is_strided ? tensor.strides().vec() : std::vector<int64_t>{},
          .dtype = std::string(c10::getDtypeNames(tensor.scalar_type()).first),
          .device_type = c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true),
          .layout = is_strided ? "Strided" : cat(tensor.layout()),
          .requires_grad = tensor.requires_grad()};
}

Comparison require_same(const std::vector<Manifest>& manifests, const Log& log) {
  Comparison result = compare(manifests);
  if (!result.error.empty()) {
    log.raise<MismatchError>("mismatch", result.error,
                             {{"names", result.names}, {"ranks", result.ranks}});
  }
  return result;
}

void verify(ControlChannel& control, const Manifest& mine, Waiter& waiter, const Log& log) {
  control.post(encode(digest(mine)));
  const auto digests = records_in<uint64_t>(control.collect(waiter));
  if (std::ranges::count(digests, digests.front()) == std::ssize(digests)) return;
  warn_of_names(require_same(gather(control, mine, waiter), log), log);
}

void warn_of_names(const Comparison& comparison, const Log& log) {
  if (comparison.warning.empty()) return;
  log.warn("names", comparison.warning, {{"names", comparison.names}, {"ranks", comparison.ranks}});
}

}  // namespace instep
