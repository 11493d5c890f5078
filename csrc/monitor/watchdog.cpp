#include "monitor/watchdog.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "monitor/diagnose.h"

namespace instep {
namespace {

constexpr Seconds kLookInterval = 0.2;
// How long a live rank may take to answer.
constexpr Seconds kAnswerTime = 0.6;
// How long the cause of a backend's failure may take to become known.
constexpr Seconds kGracePeriod = 1.5;

// How long a signal's handler may be kept waiting. torchrun kills a rank 30 s after SIGTERM.
constexpr Seconds kLongestDeferral = 20;

// A waiting rank with many links asks less often.
Seconds question_interval(Deadlines deadlines, int links) {
  return std::min(std::clamp(links / 64.0, 0.5, 10.0), std::max(deadlines.patience / 3, kTick));
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<PeerMonitor> monitor, Deadlines deadlines, Log log)
    : monitor_(std::move(monitor)),
      registration_(monitor_->register_wrapper(log)),
      patience_(deadlines.patience),
      question_interval_(question_interval(deadlines, monitor_->linked_ranks())),
      log_(std::move(log)),
      timeout_(deadlines.timeout) {
  progress().thread = pthread_self();
}

void Watchdog::still_waiting(Seconds since) {
  if (is_stopped_) throw Error("the process group was shut down in the middle of a collective.");
  check_interrupt(since);
  if (since != wait_.since) {
    wait_ = {.since = since,
             .next_look = since + kLookInterval,
             .next_question = since + question_interval_};
    progress().awaited = progress().rounds.load();
  }
  const Seconds time = now();
  if (time >= wait_.next_question) {
    monitor_->ask(wrapper());
    wait_.next_question = time + question_interval_;
  }
  if (time < wait_.next_look) return raise_if_announced();
  wait_.next_look = time + kLookInterval;
  const GroupStatus status = look(since, time - question_interval_ - kAnswerTime);
  // Check after taking the status, because a rank announces its diagnosis before its exit notice.
  raise_if_announced();
  diagnose(status, time - since);
}

void Watchdog::check_interrupt(Seconds since) const {
  ++progress().watchdog_calls;
  monitor_->interpreter().check_interrupt(now() - since >= std::min(patience_, kLongestDeferral));
}

void Watchdog::check_presence(Seconds since) {
  check_interrupt(since);
  const GroupStatus status = look(since, since);
  raise_if_announced();
  if (const auto diagnosis = diagnose_absence(status)) raise(*diagnosis);
}

void Watchdog::diagnose(const GroupStatus& status, Seconds waited) {
  if (const auto diagnosis = diagnose_absence(status)) raise(*diagnosis);
  // Sampling needs the GIL, so it comes only once there is a suspicion.
  if (diagnose_crossed_wrappers(status)) {
    if (const auto diagnosis = diagnose_crossed_wrappers(with_own_stack(status))) raise(*diagnosis);
  }

  // Nobody is called silent before having had time to answer.
  const Seconds patience =
      std::max(std::min(patience_, timeout_.load() / 2), question_interval_ + kAnswerTime);
  if ((waited >= patience || fail_fast_) && is_blocked_()) {
    if (auto diagnosis = diagnose_foreign_collective(with_own_stack(status))) {
      if (fail_fast_)
        diagnosis->message.insert(0, cat("backward raised on rank ", status.rank, ", and "));
      raise(*diagnosis);
    }
  }
  if (waited < patience) return;

  Diagnosis delay = describe_delay(status, waited);
  if (fail_fast_) {
    raise({false,
           "failed",
           cat("backward raised on rank ", status.rank, ", which could not end the step in good ",
               "order: ", delay.message, "Fix that error, or restart the job."),
           {status.rank}});
  }
  // A rank that is not linked to the late ones leaves the word to those that are.
  const bool is_unsure = delay.ranks.empty() && !status.knows_all_ranks();
  if (waited >= timeout_.load() + (is_unsure ? kGracePeriod : 0)) {
    delay.cause = "timeout";
    delay.message +=
        "That is the process group's timeout. If the wait is expected, pass a longer timeout= to\n"
        "init_process_group. If a rank ran out of data, use `with ddp.join():`.";
    raise(delay);
  }
  if ((!is_unsure || status.rank == 0) && !std::exchange(wait_.has_warned, true)) {
    log_.warn(delay.cause,
              cat(delay.message, "Training goes on when it arrives, or fails after ",
                  timeout_.load(), " s. INSTEP_PATIENCE sets when this is said."),
              {{"ranks", delay.ranks}, {"waited", waited}});
  }
}

void Watchdog::failed(const std::string& what) {
  // A backend says "connection closed" of whichever neighbour it noticed, which need not be the
  // rank where the trouble began.
  const Seconds since = now();
  while (now() - since < kGracePeriod) {
    monitor_->ask(wrapper());
    std::this_thread::sleep_for(std::chrono::duration<double>(kTick));
    check_presence(since);
  }
  constexpr size_t kMostText = 2000;
  const GroupStatus status = look(since, since);
  Diagnosis diagnosis = describe_delay(status, kGracePeriod);
  diagnosis.cause = "backend";
  diagnosis.message = cat("the process group failed on rank ", status.rank, ":\n",
                          indent(what.substr(0, kMostText), "  "), "Since then, ",
                          diagnosis.message, "Check the network, and restart the job.");
  raise(diagnosis);
}

GroupStatus Watchdog::look(Seconds since, Seconds heard_after) const {
  GroupStatus status = monitor_->group_status(wrapper(), since, heard_after);
  if (describe_) status.call = describe_();
  return status;
}

GroupStatus Watchdog::with_own_stack(GroupStatus status) const {
  status.mine.stack_info = monitor_->interpreter().sample_stack(progress().thread);
  return status;
}

void Watchdog::raise_if_announced() {
  if (const auto diagnosis = monitor_->diagnosis(wrapper())) raise(*diagnosis);
}

void Watchdog::raise(const Diagnosis& diagnosis) {
  // Send the diagnosis to the other deadlocked wrappers first. Otherwise their ranks would report
  // this rank's exit as the cause.
  for (const WrapperId other : diagnosis.also_ends) monitor_->announce(other, diagnosis);
  monitor_->announce(wrapper(), diagnosis);
  const Fields fields{{"ranks", diagnosis.ranks},
                      {"step", static_cast<int64_t>(progress().steps + 1)}};
  if (diagnosis.cause == "lost") {
    const std::string advice = advise_ ? advise_() : kCanStillSave;
    log_.raise<PeerLostError>(diagnosis.cause, cat(diagnosis.message, "\n", advice), fields);
  }
  if (diagnosis.is_loss) log_.raise<PeerLostError>(diagnosis.cause, diagnosis.message, fields);
  log_.raise<DesyncError>(diagnosis.cause, diagnosis.message, fields);
}

}  // namespace instep
