#include "reducer/stats.h"

#include <algorithm>

#include "log/text.h"

namespace instep {

void Stats::add(const StepRecord& record) {
  ++steps;
  compute += record.compute;
  communication += record.communication;
  waiting += record.waiting;
  bytes += record.bytes;
  buckets_started_early += std::ranges::count_if(
      record.bucket_starts, [&](Seconds start) { return start < record.backward_end; });
  unused = record.unused;
}

Event describe_step(uint64_t number, const StepRecord& record) {
  return {"step",
          cat("finished step ", number),
          {{"step", static_cast<int64_t>(number)},
           {"start", record.start},
           {"backward_start", record.backward_start},
           {"backward_end", record.backward_end},
           {"agreed", record.agreed},
           {"end", record.end},
           {"bucket_starts", record.bucket_starts},
           {"compute_seconds", record.compute},
           {"communication_seconds", record.communication},
           {"waiting_seconds", record.waiting},
           {"bytes", static_cast<int64_t>(record.bytes)},
           {"unused", static_cast<int64_t>(record.unused.size())}}};
}

}  // namespace instep
