// Carries out exchanges between many hosts, crossing the network once per host.
//
// The first few ranks of each host are its carriers, as many as the smallest host has ranks.
// Carriers with the same number form a Network. An exchange is cut into pieces, and a piece takes
// three legs, with several pieces under way at once:
//
//   inward   a ring reduces the host's sources into its carriers' buffers, a share to each;
//   across   each carrier reduces its buffer with its twins on the other hosts;
//   outward  a second ring spreads the buffers to the host's targets.
//
// Two rings, because ranks finish the leg across at different moments, and so could not agree how
// the other two interleave. The network touches only the buffers, never the user's memory.
#pragma once

#include "transport/hosts.h"
#include "transport/shm/shm_algorithm.h"
#include "transport/work.h"

namespace instep {

// Collectives in place among one carrier of each host, numbered as the hosts are. Each keeps its
// buffer alive for as long as it may touch it.
class Network {
 public:
  using Buffer = std::shared_ptr<std::byte[]>;

  virtual ~Network() = default;
  virtual std::unique_ptr<Pending> reduce(const Buffer& buffer, size_t bytes, Number number,
                                          Op op) = 0;
  virtual std::unique_ptr<Pending> broadcast(const Buffer& buffer, size_t bytes, int host) = 0;
};

struct TwoLevelShape {
  RingShape ring;
  size_t buffer_bytes;  // a multiple of kCutUnit, and the same on all hosts
  size_t buffers;

  static TwoLevelShape for_hosts(const Hosts& hosts);
};

class TwoLevel final : public Engine {
 public:
  static size_t bytes_for(const Hosts& hosts, TwoLevelShape shape);

  // `memory` is `bytes_for(hosts, shape)` zeroed bytes, the same for the ranks of a host. Only a
  // carrier needs a `network`.
  TwoLevel(const std::shared_ptr<std::byte>& memory, Hosts hosts, TwoLevelShape shape,
           std::unique_ptr<Network> network);

  void push(Exchange exchange) override;
  bool advance() override;
  bool can_advance() const override;
  bool is_idle() const override { return pieces_.empty(); }
  void forget() override;
  std::optional<std::string> failure() const override { return failure_; }
  Bell& bell() const override { return *bell_; }
  // Most waits are for the network, whose threads need the core.
  Seconds vigilance() const override { return 1e-4; }
  std::optional<int64_t> take_suspect() override { return inward_.take_suspect(); }

 private:
  struct Piece {
    Run source;
    Run target;
    Reduction reduction;           // within this host
    std::optional<int> root_host;  // of a broadcast
    std::vector<size_t> shares;    // bytes, by local rank

    Network::Buffer buffer;
    std::unique_ptr<Pending> pending;
    uint64_t mark = 0;  // in the ring that it was last pushed to
  };

  void cut(const Exchange& exchange, size_t start, size_t bytes, const Reduction& reduction,
           std::optional<int> root_host);
  Reduction within_host(const Reduction& reduction) const;
  Run buffer_of(const Piece& piece) const;

  bool can_go_inward() const;
  bool can_go_across() const;
  bool can_go_outward() const;
  bool can_retire() const;
  void go_inward(Piece& piece);
  void go_across(Piece& piece);
  void go_outward(Piece& piece);
  void retire();

  const Hosts hosts_;
  const int local_rank_;
  const size_t carriers_;
  const TwoLevelShape shape_;
  const std::unique_ptr<Network> network_;
  const std::shared_ptr<Bell> bell_;

  Ring inward_;
  Ring outward_;
  std::deque<Piece> pieces_;
  // How many of them, from the front, have begun each leg.
  size_t gone_inward_ = 0;
  size_t gone_across_ = 0;
  size_t gone_outward_ = 0;
  std::vector<Network::Buffer> spare_;
  std::optional<std::string> failure_;
};

}  // namespace instep
