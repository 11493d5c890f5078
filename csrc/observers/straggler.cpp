#include <algorithm>
#include <cmath>
#include <set>

#include "observers/observers.h"

namespace instep {
namespace {

constexpr double kLeastShare = 0.25;  // of the time, that the others wait for a straggler
constexpr int kFewestSteps = 10;

// Each End header tells how long its rank waited in the step before. Rank 0 adds those up over a
// span as long as the patience, and names each rank that waited much less than the median one.
class StragglerCheck final : public StepObserver {
 public:
  void on_end_header(Step& /*step*/, Header& end) override { end.weight = last_waiting_; }

  void on_averaged(Step& step) override {
    const StepRecord& record = step.context().record;
    last_waiting_ = record.waiting + record.waiting_before_backward + record.waiting_in_backward;
    if (step.comm().rank() != 0) return;
    const Headers& headers = step.end_round().headers();
    // A rank that is out of data waits for no fault of the others'.
    const auto is_shadow = [](const Header& header) { return header.kind == OpKind::kShadow; };
    if (waited_.size() != headers.size() || std::ranges::any_of(step.begin_headers(), is_shadow)) {
      start_span(headers.size(), record.agreed);
      return;
    }
    for (size_t rank = 0; rank < headers.size(); ++rank) waited_[rank] += headers[rank].weight;
    const Seconds span = record.agreed - since_;
    if (++steps_ < kFewestSteps || span < step.comm().watchdog().patience()) return;
    name_stragglers(step.comm().log(), span);
    start_span(headers.size(), record.agreed);
  }

 private:
  void start_span(size_t ranks, Seconds moment) {
    waited_.assign(ranks, 0);
    since_ = moment;
    steps_ = 0;
  }

  void name_stragglers(const Log& log, Seconds span) {
    std::vector<Seconds> sorted = waited_;
    std::ranges::sort(sorted);
    const Seconds median = sorted[sorted.size() / 2];
    for (size_t index = 0; index < waited_.size(); ++index) {
      const double share = std::min((median - waited_[index]) / span, 1.0);
      if (share <= kLeastShare || !named_.insert(index).second) continue;
      const Ranks rank{static_cast<int64_t>(index)};
      log.warn("straggler",
               cat(name_ranks(rank), " has kept the others waiting for ", std::lround(100 * share),
                   "% of the last ", std::lround(span),
                   " s.\nLook at its device and its data loading, and at work that it alone does."),
               {{"ranks", rank}});
    }
  }

  Seconds last_waiting_ = 0;
  // On rank 0.
  std::vector<Seconds> waited_;  // by rank, in this span
  Seconds since_ = 0;
  int steps_ = 0;
  std::set<size_t> named_;
};

}  // namespace

std::shared_ptr<StepObserver> make_straggler_check() {
  return std::make_shared<StragglerCheck>();
}

}  // namespace instep
