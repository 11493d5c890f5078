// Runs collectives between many hosts, crossing the network once per host.
//
// The first few ranks of each host are its leaders, as many as the smallest host has ranks. Leaders
// with the same local rank form a Network. A collective is cut into blocks, and a block goes
// through three phases, with several blocks under way at once:
//
//   inward    the host's sources are reduced, or copied, into its leaders' buffers;
//   network   each leader all-reduces, reduce-scatters or all-gathers its buffer with its peers;
//   outward   the leaders' buffers are copied to the host's targets.
//
// In a reduce-scatter or all-gather, each buffer has a slice of what each host's ranks own, so that
// all hosts send and receive at once.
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
  // Only its host gets each part's result.
  virtual std::unique_ptr<Work> reduce_scatter(const Buffer& buffer, const RankBytes& host_bytes,
                                               const ReduceSpec& by_host) = 0;
  virtual std::unique_ptr<Work> all_gather(const Buffer& buffer, const RankBytes& host_bytes) = 0;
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
  std::optional<int64_t> take_non_finite() override { return inward_.take_non_finite(); }

 private:
  // What a collective's blocks have in common. An all-gather has neither reduction.
  struct Reductions {
    std::optional<ReduceSpec> within_host;
    std::optional<ReduceSpec> between_hosts;
    bool is_mean_of_means = false;  // or else `between_hosts` has no weights
    bool is_scattered = false;
  };

  struct Block {
    std::shared_ptr<const Reductions> reductions;
    IoVec source;  // of an all-gather: only what this host owns
    IoVec target;
    RankBytes buffer_bytes;  // by local rank
    RankBytes host_bytes;    // of this rank's buffer, by the host that owns them
    // Of an all-gather's source: by the local rank that owns it, and by the leader that sends it.
    RankBytes owner_bytes;
    RankBytes leader_bytes;

    Network::Buffer buffer;
    std::unique_ptr<Work> work;
    uint64_t mark = 0;     // in the ShmAlgorithm that it was last pushed to
    bool is_last = false;  // of its collective
  };

  Reductions reductions_for(const CollectiveOp& collective) const;
  CollectiveOp by_host(CollectiveOp collective) const;
  IoVec buffer_of(const Block& block) const;

  bool can_start_inward() const;
  bool can_start_network() const;
  bool can_start_outward() const;
  bool can_retire() const;
  void start_inward(Block& block);
  void start_network(Block& block);
  void start_outward(Block& block);
  void retire();

  const Hosts hosts_;
  const int local_rank_;
  const size_t leaders_;
  const HierarchicalShape shape_;
  const std::unique_ptr<Network> network_;
  const std::shared_ptr<FutexEvent> event_;

  ShmAlgorithm inward_;
  ShmAlgorithm outward_;
  std::deque<Block> blocks_;
  size_t pending_ = 0;
  // How many blocks, from the front, have begun each phase.
  size_t began_inward_ = 0;
  size_t began_network_ = 0;
  size_t began_outward_ = 0;
  std::vector<Network::Buffer> spare_;
  std::optional<std::string> failure_;
};

}  // namespace instep
