#pragma once

#include "reducer/agreement.h"
#include "reducer/earlier_means.h"
#include "reducer/interfaces.h"
#include "reducer/order_guard.h"
#include "reducer/pending_buffers.h"
#include "reducer/stats.h"

namespace instep {

struct ReducerOptions {
  std::vector<size_t> bucket_limits;  // see assign_by_size
  bool rebuilds_once = false;         // the plan, after the first step
  std::optional<at::ScalarType> wire_dtype;
  bool has_lazy_buckets = false;    // flat buckets are freed after each step
  bool finalizes_manually = false;  // a step waits for Reducer::finalize after its backward
  bool has_step_callbacks = false;  // see Wrapper
  bool is_strict = true;            // replicas that stay apart are an error, and not a warning
  // For the observers. They must be the same on all ranks.
  bool checks_drift = true;
  bool checks_finite = true;
};

// What lasts from one step to the next.
struct StepContext {
  StepContext(const Log& log, std::function<void()> replan,
              std::function<std::optional<CollectiveCounts>()> count)
      : planner(shared, log),
        agreement(replica, shared, planner, std::move(replan)),
        order_guard(shared.hold, std::move(count)) {}

  ReducerOptions options;
  std::shared_ptr<Communicator> comm;
  Replica replica;
  SharedState shared;
  Planner planner;
  Agreement agreement;
  CollectiveOrderGuard order_guard;
  PendingBuffers buffers;
  EarlierMeans earlier_means;
  std::unique_ptr<BucketReduction> reduction;
  std::vector<std::shared_ptr<StepObserver>> observers;
  bool has_local_gradients = false;  // one has arrived since the last step
  StepRecord record;                 // of the step to come, or in progress
  Stats stats;
};

}  // namespace instep
