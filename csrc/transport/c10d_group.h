#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "transport/courier.h"
#include "transport/group.h"

namespace instep {

// The user's own process group, with whatever backends it has.
std::shared_ptr<Group> borrow_group(c10::intrusive_ptr<c10d::ProcessGroup> group);

// A backend made for instep alone. If collectives are still pending when the Group is dropped, the
// backend is leaked, because its destructor would wait for ranks that may never come.
std::shared_ptr<Group> own_group(c10::intrusive_ptr<c10d::Backend> backend);

// `backend` is a Gloo backend that nothing else uses.
std::unique_ptr<Courier> make_gloo_courier(c10::intrusive_ptr<c10d::Backend> backend);

}  // namespace instep
