// What ranks do when the headers that open an exchange differ.
#pragma once

#include "comm/communicator.h"
#include "reducer/planner.h"

namespace instep {

// Not thread safe.
class Agreement {
 public:
  // `replan` follows a change in which parameters are planned.
  Agreement(Replica& replica, const Planner& planner, std::function<void()> replan)
      : replica_(replica), planner_(planner), replan_(std::move(replan)) {}

  // For a header: of all that decides which bytes travel together.
  uint64_t digest() const;
  // Whether the exchange that these headers open can go ahead without `settle`.
  bool holds(const Headers& headers) const;
  // Returns if it can go ahead, perhaps with another plan. Otherwise all ranks throw the same
  // MismatchError, after which the channel is still good, or DesyncError.
  void settle(Channel& channel, const Headers& headers);
  // Opens an exchange: posts, collects and settles.
  Headers meet(Channel& channel, const Header& header);

 private:
  // Returns the ranks' digests.
  std::vector<uint64_t> require_same_plan(Channel& channel) const;
  // A broadcast sends each device's tensors together.
  void require_same_split(Channel& channel, bool with_params) const;

  Replica& replica_;
  const Planner& planner_;
  const std::function<void()> replan_;

  // The ranks' digests, when they last proved to differ only in names.
  std::vector<uint64_t> tolerated_;
  bool has_warned_ = false;
};

}  // namespace instep
