// Turns what the set-up found into a Mailbox, and an Engine or a Transport.
#pragma once

#include "transport/c10d/group.h"
#include "transport/control_channel.h"
#include "transport/hosts.h"
#include "transport/shm/executor.h"
#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace instep {

struct Wiring {
  // With no segment, every rank counts as a host.
  Hosts hosts;
  std::shared_ptr<Segment> segment;  // shared by this host's ranks
  // Between hosts. Null on a rank that is not its host's first, or not a carrier.
  std::shared_ptr<Group> headers;
  std::shared_ptr<Group> data;
  bool has_spare_core = false;
};

size_t segment_bytes(const Hosts& hosts);
std::unique_ptr<Mailbox> make_mailbox(const Wiring& wiring);
std::unique_ptr<Engine> make_engine(const Wiring& wiring);
// For CPU tensors.
std::unique_ptr<Transport> make_transport(const Wiring& wiring);

}  // namespace instep
