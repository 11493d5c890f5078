#include "transport/shm/host_transport.h"

#include "transport/shm/tensor_spans.h"

namespace instep {

Transport::Handle HostTransport::all_reduce(TensorRefs refs, const Weights& weights,
                                            at::ScalarType wire) {
  ReduceSpec mean{number_of(wire).value(), Op::kSum, weights, refs.front().tag >= 0};
  CollectiveOp collective = CollectiveOp::all_reduce(iovec_of(refs), std::move(mean));
  return start_holding(std::move(collective), std::move(refs));
}

Transport::Handle HostTransport::reduce_scatter(Shards shards, const Weights& weights,
                                                at::ScalarType wire) {
  CollectiveOp collective = reduce_scatter_of(shards, rank_, size_);
  collective.reduction = {number_of(wire).value(), Op::kSum, weights, shards.front().tag >= 0};
  return start_holding(std::move(collective), {shards.begin(), shards.end()});
}

Transport::Handle HostTransport::all_gather(Shards shards) {
  return start_holding(all_gather_of(shards, rank_, size_), {shards.begin(), shards.end()});
}

Transport::Handle HostTransport::broadcast(TensorRefs refs, int root) {
  CollectiveOp collective = CollectiveOp::broadcast(iovec_of(refs), root, rank_, size_);
  return start_holding(std::move(collective), std::move(refs));
}

void HostTransport::poll() {
  executor_.poll();
  release_completed();
}

bool HostTransport::abandon() {
  executor_.abandon();
  held_.clear();
  return true;
}

void HostTransport::complete(uint64_t number, Waiter& waiter, bool /*on_host*/) {
  executor_.wait(number, waiter);
  release_completed();
}

Transport::Handle HostTransport::start_holding(CollectiveOp collective, TensorRefs refs) {
  if (collective.source.bytes() > 0) held_.emplace_back(executor_.started() + 1, std::move(refs));
  return start(std::move(collective));
}

void HostTransport::release_completed() {
  while (!held_.empty() && held_.front().first <= completed()) held_.pop_front();
}

}  // namespace instep
