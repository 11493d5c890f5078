#include "comm/topology.h"

#include <ATen/ops/from_blob.h>

#include "transport/c10d/factories.h"
#include "transport/hierarchical/hierarchical_algorithm.h"
#include "transport/hierarchical/hierarchical_control.h"
#include "transport/shm/host_transport.h"

namespace instep {
namespace {

class GroupNetwork final : public Network {
 public:
  explicit GroupNetwork(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  std::unique_ptr<Pending> reduce(const Buffer& buffer, size_t bytes, Number number,
                                  Op op) override {
    return group_->reduce(tensor_over(buffer, bytes, dtype_of(number)), op);
  }
  std::unique_ptr<Pending> broadcast(const Buffer& buffer, size_t bytes, int host) override {
    return group_->broadcast(tensor_over(buffer, bytes, at::kByte), host);
  }

 private:
  static at::Tensor tensor_over(const Buffer& buffer, size_t bytes, at::ScalarType dtype) {
    const auto length = static_cast<int64_t>(bytes / c10::elementSize(dtype));
    return at::from_blob(buffer.get(), {length}, [buffer](void*) {}, dtype);
  }

  const std::shared_ptr<Group> group_;
};

// A segment holds the mailbox, and then the engine.
size_t mailbox_bytes(const Hosts& hosts) {
  return hosts.count() == 1 ? ShmMailbox::bytes_for(hosts.size())
                            : RelayedMailbox::bytes_for(hosts);
}

std::shared_ptr<std::byte> memory_at(const std::shared_ptr<Segment>& segment, size_t offset) {
  return {segment, segment->data() + offset};
}

}  // namespace

size_t segment_bytes(const Hosts& hosts) {
  return mailbox_bytes(hosts) +
         (hosts.count() == 1 ? Ring::bytes_for(hosts.size(), RingShape::for_ranks(hosts.size()))
                             : TwoLevel::bytes_for(hosts, TwoLevelShape::for_hosts(hosts)));
}

std::unique_ptr<Mailbox> make_mailbox(const Wiring& wiring) {
  const Hosts& hosts = wiring.hosts;
  auto between_hosts = wiring.headers ? make_c10d_mailbox(wiring.headers, c10::kCPU) : nullptr;
  if (!wiring.segment) return between_hosts;
  const auto memory = memory_at(wiring.segment, 0);
  if (hosts.count() == 1) return std::make_unique<ShmMailbox>(memory, hosts.rank(), hosts.size());
  return std::make_unique<RelayedMailbox>(memory, hosts, std::move(between_hosts));
}

std::unique_ptr<Engine> make_engine(const Wiring& wiring) {
  const Hosts& hosts = wiring.hosts;
  const auto memory =
      memory_at(wiring.segment ? wiring.segment : Segment::create(segment_bytes(hosts)),
                mailbox_bytes(hosts));
  if (hosts.count() == 1) {
    return std::make_unique<Ring>(memory, hosts.rank(), hosts.size(),
                                  RingShape::for_ranks(hosts.size()));
  }
  return std::make_unique<TwoLevel>(
      memory, hosts, TwoLevelShape::for_hosts(hosts),
      wiring.data ? std::make_unique<GroupNetwork>(wiring.data) : nullptr);
}

std::unique_ptr<Transport> make_transport(const Wiring& wiring) {
  if (!wiring.segment) return make_c10d_transport(wiring.data);
  // The network must be kept busy while backward runs, even at the price of context switches.
  const bool use_worker = wiring.has_spare_core || wiring.hosts.count() > 1;
  return make_engine_transport(std::make_unique<Driver>(make_engine(wiring), use_worker),
                               wiring.hosts.rank(), wiring.hosts.size());
}

}  // namespace instep
