// Turns what the set-up found into a Connection.
#pragma once

#include "comm/communicator.h"
#include "transport/hosts.h"
#include "transport/shm/host_transport.h"
#include "transport/shm/segment.h"

namespace instep {

struct Topology {
  // With no segment, every rank counts as a host.
  Hosts hosts;
  std::shared_ptr<Segment> segment;  // shared by this host's ranks
  // Between hosts. `make_control` is empty except on each host's first rank, and `data` except on
  // the leaders (see HierarchicalAlgorithm).
  std::function<std::unique_ptr<ControlChannel>()> make_control;
  std::shared_ptr<Group> data;
  bool has_spare_core = false;
  size_t threads = 1;  // that each rank can move data on. The same on all.
};

size_t segment_bytes(const Hosts& hosts, size_t threads = 1);
// Tensors on an accelerator always travel through `users`. For the backend, CPU tensors always get
// a HostTransport, which the calling thread moves.
Connection connect(const Topology& topology, Holder holder, std::shared_ptr<Watchdog> watchdog,
                   const std::shared_ptr<Group>& users, const void* address);

}  // namespace instep
