#include "transport/device/packing.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/empty.h>

namespace instep {
namespace {

at::Tensor view_of(const at::Tensor& tensor, at::ScalarType dtype, int64_t start, int64_t count) {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t first = tensor.storage_offset() * tensor.element_size() / width;
  return at::empty({0}, tensor.options().dtype(dtype))
      .set_(tensor.storage(), first + start, {count}, {1});
}

// The pieces that do not lie in `flat` already, and their parts of it.
auto parts_of(const Pieces& pieces, const at::Tensor& flat) {
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> parts;
  for (const Piece& piece : pieces) {
    if (flat.is_alias_of(piece.ref.tensor)) continue;
    views.push_back(piece.view(flat.scalar_type()));
    parts.push_back(flat.narrow(0, piece.offset, piece.count));
  }
  return std::pair(std::move(views), std::move(parts));
}

}  // namespace

at::Tensor flat_view(const at::Tensor& tensor, at::ScalarType dtype) {
  return view_of(tensor, dtype, 0, static_cast<int64_t>(tensor.nbytes() / c10::elementSize(dtype)));
}

at::ScalarType dtype_behind(at::ScalarType wire, const at::Tensor& tensor) {
  return wire == at::kByte ? at::kByte : c10::toRealValueType(tensor.scalar_type());
}

at::Tensor Piece::view(at::ScalarType wire) const {
  return view_of(ref.tensor, dtype_behind(wire, ref.tensor), start, count);
}

Pieces end_to_end(const TensorRefs& refs) {
  Pieces pieces;
  int64_t offset = 0;
  for (const TensorRef& ref : refs) {
    const int64_t count = ref.tensor.numel() * (ref.tensor.is_complex() ? 2 : 1);
    if (count > 0) pieces.push_back({ref, 0, count, offset});
    offset += count;
  }
  return pieces;
}

void pack_with_aten(const Pieces& pieces, std::optional<double> scale, const at::Tensor& flat) {
  if (scale == 0.0) return (void)flat.zero_();
  if (const auto [views, parts] = parts_of(pieces, flat); !views.empty()) {
    at::_foreach_copy_(parts, views);
  }
  if (scale && *scale != 1) flat.mul_(*scale);
}

void unpack_with_aten(const at::Tensor& flat, const Pieces& pieces) {
  const auto [views, parts] = parts_of(pieces, flat);
  at::_foreach_copy_(views, parts);
}

void scale_with_aten(const Pieces& pieces, double scale) {
  if (scale == 1) return;
  std::vector<at::Tensor> views;
  for (const Piece& piece : pieces) views.push_back(piece.view(at::kFloat));
  scale == 0 ? at::_foreach_zero_(views) : at::_foreach_mul_(views, scale);
}

}  // namespace instep
