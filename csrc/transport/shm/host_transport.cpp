#include "transport/shm/host_transport.h"

namespace instep {

Transport::Handle HostTransport::all_reduce(TensorRefs refs, const Weights& weights,
                                            at::ScalarType wire) {
  ReduceSpec mean{number_of(wire).value(), Op::kSum, weights, refs.front().tag >= 0};
  IoVec data;
  hold(std::move(refs), data);
  return start(CollectiveOp::all_reduce(std::move(data), std::move(mean)));
}

Transport::Handle HostTransport::reduce_scatter(Shards shards, const Weights& weights,
                                                at::ScalarType wire) {
  ReduceSpec mean{number_of(wire).value(), Op::kSum, weights};
  CollectiveOp collective{.is_reduce_scatter = true};
  for (TensorRefs& refs : shards) {
    mean.checks_finite |= !refs.empty() && refs.front().tag >= 0;
    const size_t before = collective.source.bytes();
    hold(std::move(refs), collective.source);
    collective.rank_bytes.push_back(collective.source.bytes() - before);
  }
  collective.target = only_part_of(collective.source, collective.rank_bytes, rank_);
  collective.reduction = std::move(mean);
  return start(std::move(collective));
}

Transport::Handle HostTransport::all_gather(Shards shards) {
  CollectiveOp collective;
  for (int owner = 0; owner < size_; ++owner) {
    IoVec& present = owner == rank_ ? collective.source : collective.target;
    IoVec& absent = owner == rank_ ? collective.target : collective.source;
    hold(std::move(shards[owner]), present);
    collective.rank_bytes.push_back(present.bytes() - absent.bytes());
    absent.append({.bytes = collective.rank_bytes.back()});
  }
  return start(std::move(collective));
}

Transport::Handle HostTransport::broadcast(TensorRefs refs, int root) {
  IoVec data;
  hold(std::move(refs), data);
  return start(CollectiveOp::broadcast(std::move(data), root, rank_, size_));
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

void HostTransport::hold(TensorRefs refs, IoVec& iovec) {
  iovec.reserve(refs.size());
  for (const auto& [tensor, tag] : refs) {
    iovec.append({static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), tag});
  }
  if (iovec.bytes() > 0) held_.emplace_back(executor_.started() + 1, std::move(refs));
}

void HostTransport::release_completed() {
  while (!held_.empty() && held_.front().first <= completed()) held_.pop_front();
}

}  // namespace instep
