#include "reducer/stats.h"

#include <algorithm>
#include <atomic>

#include "base/text.h"

namespace instep {
namespace {

struct HoldWords {
  const char* name;
  const char* reason;
};

// In the order of Hold.
constexpr HoldWords kHoldWords[] = {
    {"", ""},
    {"first_step", "nothing is known yet about the collectives that backward issues"},
    {"unequal_collectives", "ranks began it having issued different numbers of collectives"},
    {"reentrant_checkpoint",
     "a communication hook may see a bucket only once, and a reentrant checkpoint may reach a "
     "parameter twice. Pass use_reentrant=False"},
    {"collective_in_forward",
     "the forward issued a collective, as SyncBatchNorm's does, and ranks are not known to reach "
     "those of its backward at the same points"},
    {"collective_in_backward",
     "a backward issued a collective (one of yours, or another wrapper's bucket), and ranks are "
     "not "
     "known to reach it at the same point"},
    {"dropped_forward",
     "a forward that got no backward has armed one under no_sync(). Run that forward under "
     "no_grad"},
    {"create_graph", "the averaged gradients are differentiated (create_graph=True)"},
    {"backend", "makes the host wait for each collective"},
};
static_assert(std::size(kHoldWords) == static_cast<size_t>(Hold::kBackend) + 1);

std::atomic<uint64_t> all_steps = 0;

}  // namespace

uint64_t steps_of_process() {
  return all_steps;
}

void StepRecord::finish(Seconds last_end) {
  end = now();
  if (start == 0) start = backward_start;
  previous_end = last_end == 0 ? start : last_end;
  compute += backward_end - backward_start - communication - waiting_in_backward;
  communication += end - backward_end - waiting + buffer_time;
  waiting += waiting_before_backward + waiting_in_backward;
  other = std::max(0.0, end - previous_end - compute - communication - waiting);
}

void Stats::add(const StepRecord& record) {
  ++steps;
  ++all_steps;
  compute += record.compute;
  communication += record.communication;
  waiting += record.waiting;
  other += record.other;
  last_end = record.end;
  bytes += record.bytes;
  buckets_started_early += std::ranges::count_if(
      record.bucket_starts, [&](Seconds start) { return start < record.backward_end; });
  unused = record.unused;
  hold = record.hold;
}

Event describe_step(uint64_t number, const StepRecord& record) {
  return {"step",
          cat("finished step ", number),
          {{"step", static_cast<int64_t>(number)},
           {"previous_end", record.previous_end},
           {"start", record.start},
           {"backward_start", record.backward_start},
           {"backward_end", record.backward_end},
           {"agreed", record.agreed},
           {"end", record.end},
           {"bucket_starts", record.bucket_starts},
           {"compute_seconds", record.compute},
           {"communication_seconds", record.communication},
           {"waiting_seconds", record.waiting},
           {"other_seconds", record.other},
           {"bytes", static_cast<int64_t>(record.bytes)},
           {"unused", static_cast<int64_t>(record.unused.size())}}};
}

std::string name_of(Hold hold) {
  return kHoldWords[static_cast<size_t>(hold)].name;
}

Event describe_hold(Hold hold, const std::string& backend) {
  const std::string opening = "communication does not overlap backward, because ";
  const char* reason = kHoldWords[static_cast<size_t>(hold)].reason;
  const Fields fields{{"cause", "overlap"}, {"reason", name_of(hold)}};
  if (hold != Hold::kBackend) return {"overlap", cat(opening, reason, "."), fields};
  if (backend == "gloo") return {"overlap", cat(opening, "Gloo ", reason, "."), fields};
  return {"warning",
          cat(opening, "instep does not know whether the backend \"", backend, "\" ", reason,
              ". The gradients are right all the same."),
          fields};
}

}  // namespace instep
