#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/clock.h"
#include "transport/c10d/group.h"
#include "transport/peer_channel.h"

namespace instep {

// The user's own process group, with whatever backends it has.
std::shared_ptr<Group> borrow_group(c10::intrusive_ptr<c10d::ProcessGroup> group);

// Gloo backends made for instep alone. `in_order` has a single thread, and serves the reductions
// that Gloo lacks or would round too often; it may be null if there will be none. If collectives
// are still pending when the Group is dropped, the backends are leaked, because their destructors
// would wait for ranks that may never come.
std::shared_ptr<Group> own_group(c10::intrusive_ptr<c10d::Backend> backend,
                                 c10::intrusive_ptr<c10d::Backend> in_order = {});

std::unique_ptr<Work> wrap_work(c10::intrusive_ptr<c10d::Work> native);

// For these two, `backend` is a Gloo backend that nothing else uses.
std::unique_ptr<PeerChannel> make_gloo_peer_channel(c10::intrusive_ptr<c10d::Backend> backend);
std::unique_ptr<ControlChannel> make_gloo_control(c10::intrusive_ptr<c10d::Backend> backend);
// For a send or a recv, which may not time out.
inline constexpr auto kGlooForever = std::chrono::hours(24 * 365 * 10);

// A PrefixStore for Gloo's constructor, which waits for keys by polling. A TCPStore serves no other
// thread while one blocks in it, and a second connection would cost its server a socket for each
// rank.
c10::intrusive_ptr<c10d::Store> make_polling_store(const std::string& prefix,
                                                   c10::intrusive_ptr<c10d::Store> store);

// A PrefixStore whose calls throw DistNetworkError if a TCPStore below it has not answered within
// `timeout`, and from then on. A TCPStore's own timeout does not cover a server that is cut off.
c10::intrusive_ptr<c10d::Store> make_deadline_store(const std::string& prefix,
                                                    c10::intrusive_ptr<c10d::Store> store,
                                                    Seconds timeout);

}  // namespace instep
