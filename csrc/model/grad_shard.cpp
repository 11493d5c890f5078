#include "model/grad_shard.h"

#include "transport/device/packing.h"

namespace instep {

void Shard::open(at::Tensor& gradient, const at::Tensor& stand_in) {
  if (openings_++ > 0) return;
  has_part_ = is_wanted_ = gradient.defined() && gradient.has_storage() &&  //
                           gradient.is_alias_of(stand_in);
  if (has_part_) gradient = rest;
  rest.reset();
}

void Shard::close(at::Tensor& gradient, const at::Tensor& stand_in, bool was_used) {
  is_wanted_ |= was_used;
  if (--openings_ == 0 && has_part_ && is_wanted_) rest = std::exchange(gradient, stand_in);
}

void Shard::receive(const at::Tensor& flat) {
  const bool adds = std::exchange(has_part_, true);
  if (part_.numel() == 0) return;
  const at::Tensor mine = flat_view(part_, part_.scalar_type());
  const at::Tensor mean = flat.narrow(0, start_, mine.numel());
  if (adds) {
    mine.add_(mean);
  } else {
    mine.copy_(mean);
  }
}

}  // namespace instep
