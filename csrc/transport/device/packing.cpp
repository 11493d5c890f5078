#include "transport/device/packing.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "kernels/device.h"

namespace instep {
namespace {

// Small enough that the check leaves the data in cache for the scaling.
constexpr size_t kBlockBytes = size_t{32} << 10;

std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

// Returns false if it `looks` and finds a value that is not finite.
bool scale_finite(Number number, const std::byte* from, double scale, std::byte* to, size_t bytes,
                  bool looks) {
  bool finite = true;
  for (size_t at = 0; at < bytes; at += kBlockBytes) {
    const size_t block = std::min(kBlockBytes, bytes - at);
    if (looks) finite &= kernels().copy_finite(number, from + at, nullptr, block);
    const Term term{from + at, scale};
    kernels().combine({number, Op::kSum, &term, 1, 1, to + at, nullptr, block});
  }
  return finite;
}

std::optional<int64_t> pack_on_host(std::span<const TensorRef> refs, std::optional<double> scale,
                                    const at::Tensor& flat) {
  std::optional<int64_t> non_finite;
  std::byte* to = bytes_of(flat);
  for (const auto& [tensor, tag] : refs) {
    const std::byte* from = bytes_of(tensor);
    if (!scale) {
      if (to != from) std::memcpy(to, from, tensor.nbytes());
    } else if (*scale == 0) {
      std::memset(to, 0, tensor.nbytes());
    } else {
      const Number number = number_of(flat.scalar_type()).value();
      if (!scale_finite(number, from, *scale, to, tensor.nbytes(), tag >= 0 && !non_finite))
        non_finite = tag;
    }
    to += tensor.nbytes();
  }
  return non_finite;
}

void unpack_on_host(const at::Tensor& flat, std::span<const TensorRef> refs) {
  const std::byte* from = bytes_of(flat);
  for (const auto& [tensor, tag] : refs) {
    if (bytes_of(tensor) != from) std::memcpy(bytes_of(tensor), from, tensor.nbytes());
    from += tensor.nbytes();
  }
}

// Each tensor as a flat view, and its part of `flat`.
auto parts_of(std::span<const TensorRef> refs, const at::Tensor& flat) {
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> parts;
  int64_t start = 0;
  for (const TensorRef& ref : refs) {
    views.push_back(flat_view(ref.tensor, dtype_behind(flat, ref.tensor)));
    parts.push_back(flat.narrow(0, start, views.back().numel()));
    start += static_cast<int64_t>(padded(views.back().numel()));
  }
  return std::pair(std::move(views), std::move(parts));
}

std::optional<int64_t> pack_with_aten(std::span<const TensorRef> refs, std::optional<double> scale,
                                      const at::Tensor& flat) {
  if (scale == 0.0) {
    flat.zero_();
    return std::nullopt;
  }
  if (!flat.is_alias_of(refs.front().tensor)) {
    const auto [views, parts] = parts_of(refs, flat);
    at::_foreach_copy_(parts, views);
  }
  if (scale && *scale != 1) flat.mul_(*scale);
  return std::nullopt;
}

void unpack_with_aten(const at::Tensor& flat, std::span<const TensorRef> refs) {
  const auto [views, parts] = parts_of(refs, flat);
  at::_foreach_copy_(views, parts);
}

}  // namespace

at::Tensor flat_view(const at::Tensor& tensor, at::ScalarType dtype) {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t offset = tensor.storage_offset() * tensor.element_size() / width;
  const int64_t length = tensor.numel() * tensor.element_size() / width;
  return at::empty({0}, tensor.options().dtype(dtype))
      .set_(tensor.storage(), offset, {length}, {1});
}

at::ScalarType dtype_behind(const at::Tensor& flat, const at::Tensor& ref) {
  return flat.scalar_type() == at::kByte ? at::kByte : c10::toRealValueType(ref.scalar_type());
}

const Packer kHostPacker{pack_on_host, unpack_on_host};
const Packer kAtenPacker{pack_with_aten, unpack_with_aten};

}  // namespace instep
