// Runs collectives between many hosts, crossing the network once per host.
//
// The first few ranks of each host are its leaders, as many as the smallest host has ranks. Leaders
// with the same local rank form a Network. A collective is cut into blocks, and a block goes
// through three phases, with several blocks under way at once:
//
//   reduce-scatter  the host's sources are reduced into its leaders' buffers, a part to each;
//   network         each leader all-reduces its buffer with its peers on the other hosts;
//   all-gather      the leaders' buffers are copied to the host's targets.
//
// The first and last phases each have a ShmAlgorithm of their own, because ranks finish the network
// phase at different moments, and so could not agree how the other two interleave. The network
// touches only the buffers, never the user's memory.
#pragma once

#include "transport/hosts.h"
#include "transport/shm/shm_algorithm.h"
#include "transport/work.h"

namespace instep {

// Collectives in place among one leader of each host, numbered as the hosts are. Each keeps its
// buffer alive for as long as it may touch it.
class Network {
 public:
  using Buffer = std::shared_ptr<std::byte[]>;

  virtual ~Network() = default;
  virtual std::unique_ptr<Work> reduce(const Buffer& buffer, size_t bytes, Number number,
                                       Op op) = 0;
  // Of float16 numbers, rounded once.
  virtual std::unique_ptr<Work> mean(const Buffer& buffer, size_t bytes,
                                     const Weights& by_host) = 0;
  virtual std::unique_ptr<Work> broadcast(const Buffer& buffer, size_t bytes, int host) = 0;
};

struct HierarchicalShape {
  ShmShape shm;
  size_t buffer_bytes;  // a multiple of kCutUnit, and the same on all hosts
  size_t buffers;

  static HierarchicalShape for_hosts(const Hosts& hosts);
};

class HierarchicalAlgorithm final : public Algorithm {
 public:
  static size_t bytes_for(const Hosts& hosts, HierarchicalShape shape);

  // `memory` is `bytes_for(hosts, shape)` zeroed bytes, the same for the ranks of a host. Only a
  // leader needs a `network`.
  HierarchicalAlgorithm(const std::shared_ptr<std::byte>& memory, Hosts hosts,
                        HierarchicalShape shape, std::unique_ptr<Network> network);

  void push(CollectiveOp collective) override;
  bool advance() override;
  bool can_advance() const override;
  size_t pending() const override { return pending_; }
  void forget() override;
  std::optional<std::string> failure() const override { return failure_; }
  FutexEvent& event() const override { return *event_; }
  // Most waits are for the network, whose threads need the core.
  Seconds yield_time() const override { return 1e-4; }
  std::optional<int64_t> take_non_finite() override { return reduce_scatter_.take_non_finite(); }

 private:
  struct Block {
    IoVec source;
    IoVec target;
    ReduceSpec reduction;            // within this host
    std::optional<int> root_host;    // of a broadcast
    std::vector<size_t> rank_bytes;  // by local rank

    std::optional<Weights> host_weights;  // if the network takes a mean of the hosts' means

    Network::Buffer buffer;
    std::unique_ptr<Work> work;
    uint64_t mark = 0;     // in the ShmAlgorithm that it was last pushed to
    bool is_last = false;  // of its collective
  };

  void cut(const CollectiveOp& collective, size_t start, size_t bytes, const ReduceSpec& reduction,
           std::optional<int> root_host);
  void cut_reduction(const CollectiveOp& collective);
  IoVec buffer_of(const Block& block) const;

  bool can_start_reduce_scatter() const;
  bool can_start_network() const;
  bool can_start_all_gather() const;
  bool can_retire() const;
  void start_reduce_scatter(Block& block);
  void start_network(Block& block);
  void start_all_gather(Block& block);
  void retire();

  const Hosts hosts_;
  const int local_rank_;
  const size_t leaders_;
  const HierarchicalShape shape_;
  const std::unique_ptr<Network> network_;
  const std::shared_ptr<FutexEvent> event_;

  ShmAlgorithm reduce_scatter_;
  ShmAlgorithm all_gather_;
  std::deque<Block> blocks_;
  size_t pending_ = 0;
  // How many blocks, from the front, have begun each phase.
  size_t began_reduce_scatter_ = 0;
  size_t began_network_ = 0;
  size_t began_all_gather_ = 0;
  std::vector<Network::Buffer> spare_;
  std::optional<std::string> failure_;
};

}  // namespace instep
