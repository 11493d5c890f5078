#include "model/grad_shard.h"

#include "transport/device/packing.h"

namespace instep {

void GradShard::open(at::Tensor& gradient, const at::Tensor& placeholder) {
  if (openings_++ > 0) return;
  is_claimed_ = false;
  has_local_shard_ = is_wanted_ = gradient.defined() && gradient.has_storage() &&  //
                                  gradient.is_alias_of(placeholder);
  if (has_local_shard_) gradient = unreduced;
  unreduced.reset();
}

void GradShard::close(at::Tensor& gradient, const at::Tensor& placeholder, bool was_used) {
  is_wanted_ |= was_used;
  if (--openings_ == 0 && has_local_shard_ && is_wanted_)
    unreduced = std::exchange(gradient, placeholder);
}

void GradShard::receive(const at::Tensor& flat) {
  const bool adds = std::exchange(has_local_shard_, true);
  if (local_shard_.numel() == 0 || !flat.defined()) return;
  const at::Tensor mine = flat_view(local_shard_, local_shard_.scalar_type());
  const at::Tensor mean = flat.narrow(0, start_, mine.numel());
  if (adds) {
    mine.add_(mean);
  } else {
    mine.copy_(mean);
  }
}

}  // namespace instep
