#include "comm/topology.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <numeric>

#include "transport/c10d/transports.h"
#include "transport/hierarchical/hierarchical_algorithm.h"
#include "transport/hierarchical/hierarchical_control.h"

namespace instep {
namespace {

class GroupNetwork final : public Network {
 public:
  explicit GroupNetwork(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  std::unique_ptr<Work> reduce(const Buffer& buffer, size_t bytes, Number number, Op op) override {
    return group_->reduce(tensor_over(buffer, bytes, dtype_of(number)), op);
  }
  std::unique_ptr<Work> mean(const Buffer& buffer, size_t bytes, const Weights& by_host) override {
    return group_->mean(tensor_over(buffer, bytes, at::kHalf), by_host);
  }
  std::unique_ptr<Work> reduce_scatter(const Buffer& buffer, const RankBytes& host_bytes,
                                       const ReduceSpec& by_host) override {
    const size_t bytes = std::reduce(host_bytes.begin(), host_bytes.end());
    return group_->reduce_scatter(tensor_over(buffer, bytes, dtype_of(by_host.number)), host_bytes,
                                  by_host.op, by_host.weights);
  }
  std::unique_ptr<Work> all_gather(const Buffer& buffer, const RankBytes& host_bytes) override {
    const size_t bytes = std::reduce(host_bytes.begin(), host_bytes.end());
    return group_->all_gather(tensor_over(buffer, bytes, at::kByte), host_bytes);
  }

 private:
  static at::Tensor tensor_over(const Buffer& buffer, size_t bytes, at::ScalarType dtype) {
    const auto length = static_cast<int64_t>(bytes / c10::elementSize(dtype));
    return at::from_blob(buffer.get(), {length}, [buffer](void*) {}, dtype);
  }

  const std::shared_ptr<Group> group_;
};

// A segment holds the control channel's memory, and then the algorithm's.
size_t control_bytes(const Hosts& hosts) {
  return hosts.count() == 1 ? ShmControl::bytes_for(hosts.size())
                            : HierarchicalControl::bytes_for(hosts);
}

std::shared_ptr<std::byte> memory_at(const std::shared_ptr<Segment>& segment, size_t offset) {
  return {segment, segment->data() + offset};
}

// For a rank that counts as a host of its own, perhaps because memfd_create is forbidden.
std::shared_ptr<std::byte> private_zeros(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

std::unique_ptr<ControlChannel> make_control(const Topology& topology) {
  const Hosts& hosts = topology.hosts;
  auto between_hosts = topology.make_control ? topology.make_control() : nullptr;
  if (!topology.segment) return between_hosts;
  const auto memory = memory_at(topology.segment, 0);
  if (hosts.count() == 1) return std::make_unique<ShmControl>(memory, hosts.rank(), hosts.size());
  return std::make_unique<HierarchicalControl>(memory, hosts, std::move(between_hosts));
}

// On torch's own threads. at::parallel_for would be compiled here, without torch's OpenMP.
void on_intra_op_threads(size_t count, const std::function<void(size_t)>& body) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const at::Tensor tensor = at::from_blob(numbers.data(), std::ssize(numbers), at::kLong);
  at::TensorIteratorConfig().add_const_input(tensor).build().for_each(
      [&](char** data, const int64_t*, int64_t length, int64_t) {
        std::for_each_n(reinterpret_cast<const int64_t*>(*data), length, std::cref(body));
      },
      /*grain_size=*/1);
}

std::unique_ptr<Algorithm> make_algorithm(const Topology& topology, bool use_threads) {
  const Hosts& hosts = topology.hosts;
  const auto memory = topology.segment ? memory_at(topology.segment, control_bytes(hosts))
                                       : private_zeros(segment_bytes(hosts, topology.threads));
  if (hosts.count() == 1) {
    auto algorithm = std::make_unique<ShmAlgorithm>(
        memory, hosts.rank(), hosts.size(), ShmShape::for_ranks(hosts.size(), topology.threads));
    if (use_threads) algorithm->use_threads(on_intra_op_threads);
    return algorithm;
  }
  return std::make_unique<HierarchicalAlgorithm>(
      memory, hosts, HierarchicalShape::for_hosts(hosts),
      topology.data ? std::make_unique<GroupNetwork>(topology.data) : nullptr);
}

}  // namespace

size_t segment_bytes(const Hosts& hosts, size_t threads) {
  return control_bytes(hosts) +
         (hosts.count() == 1
              ? ShmAlgorithm::bytes_for(hosts.size(), ShmShape::for_ranks(hosts.size(), threads))
              : HierarchicalAlgorithm::bytes_for(hosts, HierarchicalShape::for_hosts(hosts)));
}

Connection connect(const Topology& topology, Holder holder, std::shared_ptr<Watchdog> watchdog,
                   const std::shared_ptr<Group>& users, const void* address) {
  Transports transports{.accelerator = make_device_transport(users, make_device_ops())};
  const Hosts& hosts = topology.hosts;
  const bool is_blocking = holder == Holder::kBackend || holder == Holder::kLoop;
  if (topology.segment || is_blocking) {
    // The network must be kept busy while backward runs, even at the price of context switches.
    const bool use_worker = !is_blocking && (topology.has_spare_core || hosts.count() > 1);
    // Intra-op threads idle only while the thread that trains is the one that moves the data.
    const bool use_threads = !is_blocking && !use_worker;
    transports.cpu = std::make_unique<HostTransport>(make_algorithm(topology, use_threads),
                                                     use_worker, hosts.rank(), hosts.size());
  } else {
    transports.cpu = make_c10d_transport(topology.data);
  }
  return {make_control(topology), std::move(transports), std::move(watchdog), users, address};
}

}  // namespace instep
