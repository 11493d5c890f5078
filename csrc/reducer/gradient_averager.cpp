#include "reducer/gradient_averager.h"

#include <ATen/ops/empty.h>

#include "transport/device/packing.h"
#include "transport/device/streams.h"

namespace instep {

void fill_from(const at::Tensor& dense, const at::Tensor& gradient) {
  if (!gradient.defined()) {
    dense.zero_();
  } else if (gradient.layout() == at::kStrided) {
    dense.copy_(gradient);
  } else {
    dense.copy_(gradient.to_dense());
  }
}

TensorRef GradientAverager::prepare(at::Tensor& gradient, const Param& param, size_t index,
                                    bool is_sharded) {
  at::ScalarType dtype = param.grad_dtype();
  if (!gradient.defined() || gradient.layout() != at::kStrided) {
    at::Tensor dense = param.new_gradient(dtype);
    fill_from(dense, gradient);
    gradient = std::move(dense);
  }
  if (!number_of(dtype)) dtype = at::kFloat;  // the 8-bit formats
  const at::ScalarType wire = c10::isComplexType(dtype) ? dtype : wire_dtype_.value_or(dtype);
  if (gradient.is_cpu()) dtype = wire;  // an accelerator casts as it packs

  if (latest_.defined() &&
      (latest_.scalar_type() != dtype || latest_.device() != gradient.device() ||
       shards_.empty() == is_sharded)) {
    start();
  }
  const bool is_fit = gradient.scalar_type() == dtype && param.is_laid_out(gradient);
  latest_ = is_fit ? gradient : param.new_gradient(dtype).copy_(gradient);
  wire_ = wire;
  bytes_ += latest_.numel() * c10::elementSize(wire);
  return {latest_, step_ ? NonFinite{*step_, index}.tag() : -1};
}

void GradientAverager::add(at::Tensor& gradient, const Param& param, size_t index) {
  refs_.push_back(prepare(gradient, param, index, /*is_sharded=*/false));
  if (latest_.is_same(gradient)) return;
  when_done_.emplace_back([gradient, temporary = latest_] {
    gradient.copy_(temporary);
    record_stream("instep::free_temporary", temporary);
  });
}

void GradientAverager::add_sharded(at::Tensor& gradient, const Param& param, size_t index,
                                   const std::shared_ptr<GradShard>& shard) {
  TensorRef whole = prepare(gradient, param, index, /*is_sharded=*/true);
  shards_.emplace_back(std::move(whole), shard->ranges());
  record_stream("instep::free_gradient", std::exchange(gradient, {}));
  const at::Tensor& local = shard->local_shard();
  if (comm_.size() > 1 && comm_.transports().of(latest_.device()).is_private() &&
      local.dtype() == latest_.dtype() && shard->claim()) {
    shards_.back().result = local;
    when_done_.emplace_back([shard] { shard->receive({}); });
    return;
  }
  const at::Tensor flat = flat_view(latest_, latest_.scalar_type());
  when_done_.emplace_back([shard, flat] {
    shard->receive(flat);
    record_stream("instep::free_delivered", flat);
  });
}

void GradientAverager::start() {
  if (!latest_.defined()) return;
  Transport& transport = comm_.transports().of(std::exchange(latest_, {}).device());
  TensorRefs refs = std::exchange(refs_, {});
  Shards shards = std::exchange(shards_, {});
  Transport::Handle handle(transport, 0);
  // A single rank still calls the user's group, whose all-reduce may reach further than its size
  // says.
  if (comm_.size() > 1 || !transport.is_private()) {
    handle = shards.empty() ? transport.all_reduce(std::move(refs), weights_, wire_)
                            : transport.reduce_scatter(std::move(shards), weights_, wire_);
  }
  started_.push_back({handle, std::exchange(when_done_, {})});
}

void GradientAverager::start_flat(const std::vector<Param>& params, std::span<const size_t> members,
                                  at::Tensor flat) {
  start();
  for (const size_t index : members) add(params[index].outgoing(), params[index], index);
  const at::Tensor last = std::exchange(latest_, {});
  const at::ScalarType wire = c10::toRealValueType(wire_);
  const Pieces pieces = end_to_end(std::exchange(refs_, {}));
  if (pieces.empty()) return when_done_.clear();
  if (flat.defined()) {
    flat = flat_view(flat, wire);
  } else {
    flat = at::empty({pieces.back().offset + pieces.back().count}, last.options().dtype(wire));
    when_done_.emplace(when_done_.begin(), [flat, pieces] {
      unpack_with_aten(flat, pieces);
      record_stream("instep::free_temporary", flat);
    });
  }
  Transport& transport = *comm_.transports().accelerator;
  started_.push_back(
      {transport.all_reduce_into(flat, pieces, weights_), std::exchange(when_done_, {})});
}

void GradientAverager::poll() {
  comm_.transports().poll();
  while (!started_.empty() && started_.front().handle.is_done()) retire();
}

void GradientAverager::finish(Waiter& waiter, bool on_host) {
  comm_.transports().read_all(waiter);
  for (; !started_.empty(); retire()) {
    const Transport::Handle& handle = started_.front().handle;
    on_host ? handle.synchronize(waiter) : handle.wait(waiter);
  }
}

void GradientAverager::retire() {
  for (const auto& action : started_.front().when_done) action();
  started_.pop_front();
}

}  // namespace instep
