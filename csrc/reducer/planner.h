#pragma once

#include "comm/communicator.h"
#include "plan/arrivals.h"

namespace instep {

// Keeps the plan, and improves it from the order in which gradients really arrive.
//
// The plan is a pure function of the replica and of ready orders that change only by agreement. So
// ranks that hold the same model hold the same plan, whatever each did on its own in between.
class Planner {
 public:
  explicit Planner(Log log) : log_(std::move(log)) {}

  const Plan& plan() const { return plan_; }
  uint64_t digest() const { return digest_; }  // of the plan
  Arrivals& arrivals() { return arrivals_; }
  bool has_rebuilt() const { return rebuilds_ > 0; }

  // The limits take effect at the next `replan`.
  void set_limits(std::vector<size_t> limits) { limits_ = std::move(limits); }

  // Plans anew. Returns whether the plan changed, and if so logs it.
  bool replan(const Replica& replica);

  // Counts a finished step. After steps 1, 2, 4, 8 and so on, and then every 1,024, all ranks pool
  // their arrival orders and plan anew; with `only_once`, after the first alone. Returns whether
  // the plan changed.
  bool rebuild_if_due(Communicator& comm, const Replica& replica, bool only_once);

 private:
  const Log log_;

  std::vector<size_t> limits_;
  Plan plan_;
  uint64_t digest_ = 0;
  Arrivals arrivals_;
  std::vector<ReadyOrder> ready_orders_;
  uint64_t steps_ = 0;
  uint64_t rebuilds_ = 0;
};

}  // namespace instep
