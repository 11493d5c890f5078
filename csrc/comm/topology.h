// Turns what the set-up found into a ControlChannel, and an Algorithm or a Transport.
#pragma once

#include "transport/c10d/group.h"
#include "transport/control_channel.h"
#include "transport/hosts.h"
#include "transport/shm/executor.h"
#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace instep {

struct Topology {
  // With no segment, every rank counts as a host.
  Hosts hosts;
  std::shared_ptr<Segment> segment;  // shared by this host's ranks
  // Gloo groups between hosts. `headers` is null except on each host's first rank, and `data`
  // except on the leaders (see HierarchicalAlgorithm).
  std::shared_ptr<Group> headers;
  std::shared_ptr<Group> data;
  bool has_spare_core = false;
};

size_t segment_bytes(const Hosts& hosts);
std::unique_ptr<ControlChannel> make_control(const Topology& topology);
std::unique_ptr<Algorithm> make_algorithm(const Topology& topology);
// For CPU tensors.
std::unique_ptr<Transport> make_transport(const Topology& topology);

}  // namespace instep
