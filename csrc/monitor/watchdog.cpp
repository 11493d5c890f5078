#include "monitor/watchdog.h"

#include <algorithm>
#include <utility>

#include "monitor/diagnose.h"

namespace instep {
namespace {

constexpr Seconds kLookInterval = 0.2;
// How long a live rank may take to answer.
constexpr Seconds kAnswerTime = 0.6;
// How long the cause of a backend's failure may take to become known.
constexpr Seconds kInquest = 1.5;

// How long a signal's handler may be kept waiting. torchrun kills a rank 30 s after SIGTERM.
constexpr Seconds kLongestDeferral = 20;

// Every waiting rank asks every other, so large groups ask less often.
Seconds question_interval(Deadlines deadlines, int size) {
  return std::min(std::clamp(size / 64.0, 0.5, 10.0), std::max(deadlines.patience / 3, kTick));
}

}  // namespace

Vigil::Vigil(std::shared_ptr<Watcher> watcher, Deadlines deadlines, Log log)
    : watcher_(std::move(watcher)),
      enrolment_(watcher_->enrol(log)),
      patience_(deadlines.patience),
      question_interval_(question_interval(deadlines, watcher_->size())),
      log_(std::move(log)),
      timeout_(deadlines.timeout) {
  station().thread = pthread_self();
}

void Vigil::still_waiting(Seconds since) {
  check_interrupt(since);
  if (since != wait_.since) {
    wait_ = {.since = since,
             .next_look = since + kLookInterval,
             .next_question = since + question_interval_};
    station().awaited = station().rounds.load();
  }
  const Seconds time = now();
  if (time >= wait_.next_question) {
    watcher_->ask(wrapper());
    wait_.next_question = time + question_interval_;
  }
  if (time < wait_.next_look) return raise_if_announced();
  wait_.next_look = time + kLookInterval;
  const Evidence evidence = look(since, time - question_interval_ - kAnswerTime);
  // After the evidence, because a rank announces its verdict before it says farewell.
  raise_if_announced();
  judge(evidence, time - since);
}

void Vigil::check_interrupt(Seconds since) const {
  watcher_->interpreter().check_interrupt(now() - since >= std::min(patience_, kLongestDeferral));
}

void Vigil::check_presence(Seconds since) {
  check_interrupt(since);
  const Evidence evidence = look(since, since);
  raise_if_announced();
  if (const auto verdict = judge_absence(evidence)) raise(*verdict);
}

void Vigil::judge(const Evidence& evidence, Seconds waited) {
  if (const auto verdict = judge_absence(evidence)) raise(*verdict);
  if (const auto verdict = judge_crossed_wrappers(evidence)) raise(*verdict);

  // Nobody is called silent before having had time to answer.
  const Seconds patience = std::max(patience_, question_interval_ + kAnswerTime);
  if (waited >= patience || hurried_) {
    Evidence fuller = evidence;
    fuller.mine.whereabouts = watcher_->interpreter().locate(station().thread);
    if (auto verdict = judge_foreign_collective(fuller)) {
      if (hurried_)
        verdict->message.insert(0, cat("backward raised on rank ", evidence.rank, ", and "));
      raise(*verdict);
    }
  }
  if (waited < patience) return;

  Verdict delay = describe_delay(evidence, waited);
  if (hurried_) {
    raise({false,
           "failed",
           cat("backward raised on rank ", evidence.rank, ", which could not end the step in good ",
               "order: ", delay.message, "Fix that error, or restart the job."),
           {evidence.rank}});
  }
  if (waited >= timeout_.load()) {
    delay.cause = "timeout";
    delay.message +=
        "That is the process group's timeout. If the wait is expected, pass a longer timeout= to\n"
        "init_process_group. If a rank ran out of data, use `with ddp.join():`.";
    raise(delay);
  }
  if (!std::exchange(wait_.has_warned, true)) {
    log_.warn(delay.cause,
              cat(delay.message, "Training goes on when it arrives, or fails after ",
                  timeout_.load(), " s. INSTEP_PATIENCE sets when this is said."),
              {{"ranks", delay.ranks}, {"waited", waited}});
  }
}

void Vigil::failed(const std::string& what) {
  // A backend says "connection closed" of whichever neighbour it noticed, which need not be the
  // rank where the trouble began.
  const Seconds since = now();
  while (now() - since < kInquest) {
    watcher_->ask(wrapper());
    std::this_thread::sleep_for(std::chrono::duration<double>(kTick));
    check_presence(since);
  }
  constexpr size_t kMostText = 2000;
  Verdict verdict = describe_delay(look(since, since), kInquest);
  verdict.cause = "backend";
  verdict.message = cat("the process group failed:\n", indent(what.substr(0, kMostText), "  "),
                        "Since then, ", verdict.message, "Check the network, and restart the job.");
  raise(verdict);
}

Evidence Vigil::look(Seconds since, Seconds heard_after) const {
  Evidence evidence = watcher_->evidence(wrapper(), since, heard_after);
  if (describe_) evidence.call = describe_();
  return evidence;
}

void Vigil::raise_if_announced() {
  if (const auto verdict = watcher_->verdict(wrapper())) raise(*verdict);
}

void Vigil::raise(const Verdict& verdict) {
  // Or those who wait there would only hear that this rank has left.
  for (const WrapperId other : verdict.also_ends) watcher_->announce(other, verdict);
  watcher_->announce(wrapper(), verdict);
  const Fields fields{{"ranks", verdict.ranks},
                      {"step", static_cast<int64_t>(station().steps + 1)}};
  if (verdict.cause == "lost") {
    const std::string advice = advise_ ? advise_() : kCanStillSave;
    log_.raise<PeerLostError>(verdict.cause, cat(verdict.message, "\n", advice), fields);
  }
  if (verdict.is_loss) log_.raise<PeerLostError>(verdict.cause, verdict.message, fields);
  log_.raise<DesyncError>(verdict.cause, verdict.message, fields);
}

}  // namespace instep
