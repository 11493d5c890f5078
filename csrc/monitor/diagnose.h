// Pure functions from the group's status to an explanation.
#pragma once

#include "base/clock.h"
#include "monitor/status.h"

namespace instep {

// A rank that this wait needs has died or left.
std::optional<Diagnosis> diagnose_absence(const GroupStatus& status);

// A rank is waiting for this one in another wrapper, and so neither can move.
std::optional<Diagnosis> diagnose_crossed_wrappers(const GroupStatus& status);

// A rank is blocked in one of torch's collectives that this rank belongs to and has not issued.
std::optional<Diagnosis> diagnose_foreign_collective(const GroupStatus& status);

// For a rank that has long stood still in backward, outside instep: its buckets and the user's
// collectives were issued in another order than a peer's, and so neither can end.
std::optional<Diagnosis> diagnose_crossed_buckets(const GroupStatus& status);

// Shows each rank's call and stack, for a rank that has long stood still outside instep. Nothing if
// it is neither in one of torch's collectives nor ahead of a peer by one.
std::optional<Diagnosis> describe_blocked_collective(GroupStatus status, Seconds waited);

// Names the ranks that have not arrived and says where they are. There is always something to say.
Diagnosis describe_delay(const GroupStatus& status, Seconds waited);

}  // namespace instep
