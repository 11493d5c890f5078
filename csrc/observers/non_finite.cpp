// Says which rank's gradient was not finite before averaging. The End header tells, if the
// transports had read all gradients by then on every rank. Otherwise it takes one more round.
#include <ATen/record_function.h>

#include "observers/observers.h"

namespace instep {
namespace {

uint64_t step_of(const Header& header) {
  return NonFinite::from(header.non_finite).step;
}

void warn_of_non_finite(const Headers& headers, uint64_t number, const Step& step) {
  std::vector<std::string> by_rank(headers.size());
  std::vector<std::string> names;
  Ranks ranks;
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    if (step_of(headers[rank]) != number) continue;
    by_rank[rank] = step.params().at(NonFinite::from(headers[rank].non_finite).param).name;
    names.push_back(by_rank[rank]);
    ranks.push_back(static_cast<int64_t>(rank));
  }
  step.comm().log().warn(
      "non_finite",
      cat("a gradient held NaN or infinity in step ", number + 1,
          ", before averaging. It was first seen in:\n", format_by_rank(group_ranks(by_rank), "  "),
          "Under loss scaling this is routine. Otherwise check that rank's batch, or run it\n"
          "with torch.autograd.set_detect_anomaly(True). Repeats are reported ever more rarely."),
      {{"names", names}, {"ranks", ranks}, {"step", static_cast<int64_t>(number + 1)}});
}

class NonFiniteCheck final : public StepObserver {
 public:
  void on_agreed(Step& step) override {
    const SharedState& shared = step.context().shared;
    is_on_ =
        step.context().options.checks_finite && shared.non_finite_warnings.is_open(shared.steps);
    if (is_on_) step.averager().tag_with(shared.steps);
  }

  void on_end_header(Step& step, Header& end) override {
    bytes_at_end_ = step.averager().bytes();
    if (end.started > step.started() || !step.comm().transports().has_read_all()) return;
    end.flags |= Header::kAllRead;
    end.non_finite = step.comm().transports().take_non_finite().value_or(-1);
  }

  void on_launched(Step& step) override {
    if (!is_on_) return;
    Communicator& comm = step.comm();
    Headers headers = step.end_round().headers();
    if (step.averager().bytes() != bytes_at_end_ || !all_equal(headers, &Header::started) ||
        ranks_with(headers, Header::kAllRead).size() != headers.size()) {
      {
        RECORD_USER_SCOPE("instep::finish");
        comm.transports().read_all(comm.watchdog());
      }
      int64_t tag = headers[comm.rank()].non_finite;
      if (tag < 0) tag = comm.transports().take_non_finite().value_or(-1);
      headers = comm.exchange({.kind = OpKind::kNonFinite, .non_finite = tag});
    }
    // Accelerators report late. Take the earliest step, since a later one's NaN came from the mean.
    const Header first = std::ranges::min(headers, {}, step_of);
    if (first.non_finite < 0) return;
    step.context().shared.non_finite_warnings.close(step.context().shared.steps);
    is_on_ = false;
    warn_of_non_finite(headers, step_of(first), step);
  }

  void on_averaged(Step& step) override {
    if (!is_on_) step.comm().transports().take_non_finite();  // or it would be reported later
  }

 private:
  bool is_on_ = false;  // in this step
  uint64_t bytes_at_end_ = 0;
};

}  // namespace

std::shared_ptr<StepObserver> make_non_finite_check() {
  return std::make_shared<NonFiniteCheck>();
}

}  // namespace instep
