// What ranks do when the headers that open an exchange differ.
#pragma once

#include "reducer/planner.h"

namespace instep {

// Not thread safe.
class Agreement {
 public:
  // `replan` follows a change in the state, or in which parameters are planned.
  Agreement(Replica& replica, SharedState& shared, const Planner& planner,
            std::function<void()> replan)
      : replica_(replica), shared_(shared), planner_(planner), replan_(std::move(replan)) {}

  // A digest of all that decides which bytes travel together, for a header.
  uint64_t digest() const { return plan_digest() ^ shared_.digest(); }
  // Whether the exchange that these headers open can go ahead without `settle`.
  bool holds(const Headers& headers) const;
  // Returns if the exchange can go ahead, perhaps with another plan. Otherwise all ranks throw the
  // same MismatchError, after which the communicator is still usable, or DesyncError.
  void settle(Communicator& comm, const Headers& headers);
  // Opens an exchange: posts, collects and settles.
  Headers meet(Communicator& comm, const Header& header);

 private:
  uint64_t plan_digest() const { return mix(replica_.model_digest(), planner_.digest()); }
  void adopt_furthest_state(Communicator& comm);
  // Returns the ranks' plan digests.
  std::vector<uint64_t> require_same_plan(Communicator& comm) const;
  // A broadcast sends each device's tensors together.
  void require_same_split(Communicator& comm, bool with_params) const;

  Replica& replica_;
  SharedState& shared_;
  const Planner& planner_;
  const std::function<void()> replan_;

  // The ranks' plan digests, when they last proved to differ only in names.
  std::vector<uint64_t> tolerated_;
  bool has_warned_ = false;
};

}  // namespace instep
