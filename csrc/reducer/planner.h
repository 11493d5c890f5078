#pragma once

#include "comm/communicator.h"
#include "model/replica.h"
#include "plan/arrivals.h"
#include "reducer/shared_state.h"

namespace instep {

// Keeps the plan, and improves it from the order in which gradients really arrive.
//
// The plan is a pure function of the replica, the limits and the SharedState. So
// ranks that hold the same model hold the same plan, whatever each did on its own in between.
class Planner {
 public:
  Planner(SharedState& shared, Log log) : shared_(shared), log_(std::move(log)) {}

  const Plan& plan() const { return plan_; }
  uint64_t digest() const { return digest_; }  // of the plan
  Arrivals& arrivals() { return arrivals_; }

  // Plans anew. Returns whether the plan changed, and if so logs it.
  bool replan(const Replica& replica, std::span<const size_t> limits);

  // Collective. Counts a finished step. After steps 1, 2, 4, 8 and so on, and then every 1,024, all
  // ranks pool their arrival orders; with `only_once`, after the first alone. Returns whether they
  // did.
  bool learn_if_due(Communicator& comm, const Replica& replica, bool only_once);

 private:
  SharedState& shared_;
  const Log log_;

  Plan plan_;
  uint64_t digest_ = 0;
  Arrivals arrivals_;
};

}  // namespace instep
