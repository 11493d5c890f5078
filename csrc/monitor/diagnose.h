// Pure functions from evidence to an explanation.
#pragma once

#include "base/clock.h"
#include "monitor/status.h"

namespace instep {

// A rank that this wait needs has died or left.
std::optional<Verdict> judge_absence(const Evidence& evidence);

// A rank is waiting for this one in another wrapper, and so neither can move.
std::optional<Verdict> judge_crossed_wrappers(const Evidence& evidence);

// A rank is blocked in one of torch's collectives that this rank belongs to and has not issued.
std::optional<Verdict> judge_foreign_collective(const Evidence& evidence);

// Names the ranks that have not arrived and says where they are. There is always something to say.
Verdict describe_delay(const Evidence& evidence, Seconds waited);

}  // namespace instep
