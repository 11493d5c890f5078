#include "backend/backend_communicator.h"

#include <algorithm>

namespace instep {

BackendCommunicator::BackendCommunicator(std::unique_ptr<ControlChannel> control,
                                         std::unique_ptr<Algorithm> algorithm,
                                         std::shared_ptr<Watchdog> watchdog)
    : control_(std::move(control)),
      watchdog_(std::move(watchdog)),
      executor_(std::move(algorithm), /*use_worker=*/false) {
  watchdog_->serve_collectives([this] { return call_->describe(); });
}

BackendCommunicator::~BackendCommunicator() {
  watchdog_->leave("dropped its process group");
}

void BackendCommunicator::still_waiting(Seconds since) {
  if (is_stopped_) throw Error("the process group was shut down in the middle of a collective.");
  watchdog_->still_waiting(since);
}

void BackendCommunicator::perform(const CallSignature& call, const std::function<void()>& move) {
  if (fatal_error_) refuse_after(*fatal_error_, "process group", watchdog_->progress().log);
  if (is_stopped_) throw Error("the process group has been shut down.");
  LiveProgress& progress = watchdog_->progress();
  const auto finish = [&] {
    progress.activity = Activity::kOutside;
    progress.steps.fetch_add(1);
  };
  progress.activity = Activity::kExchange;
  call_ = &call;
  is_in_step_ = false;
  try {
    agree(call);
    if (!call.sends.empty()) match_amounts(call);
    move();
  } catch (...) {
    if (is_in_step_) {
      finish();
    } else {
      fatal_error_ = fatal_error_from(std::current_exception(), "was interrupted");
      if (!is_stopped_) watchdog_->leave("met an error, or was interrupted");
    }
    throw;
  }
  finish();
}

bool BackendCommunicator::all_say(uint64_t word) {
  watchdog_->progress().rounds.fetch_add(1);
  control_->post(encode(word));
  return std::ranges::count(records_in<uint64_t>(control_->collect(*this)), word) == size();
}

void BackendCommunicator::agree(const CallSignature& call) {
  const LiveProgress& progress = watchdog_->progress();
  if (!all_say(call.digest())) {
    const std::vector<std::string> calls = gather_bytes(*control_, call.describe(), *this);
    is_in_step_ = true;
    progress.log.raise<DesyncError>("calls", describe_calls(calls, progress.steps + 1),
                                    {{"ranks", minority_ranks(group_ranks(calls))}});
  }
  if (call.problem.empty()) return;
  is_in_step_ = true;
  progress.log.raise("argument", cat("all ranks called ", call.describe(), "."));
}

// Gloo aborts the process if an all-to-all receives more than it expects, so check first.
void BackendCommunicator::match_amounts(const CallSignature& call) {
  const auto sends = gather(*control_, call.sends, *this);
  std::string complaint;
  for (int from = 0; from < size() && complaint.empty(); ++from) {
    if (const int64_t sent = sends[from][rank()]; sent != call.expects[from]) {
      complaint = cat("expects ", count_of(call.expects[from], "element"), " from rank ", from,
                      ", which sends ", sent);
    }
  }
  const std::vector<RankGroup> complaints = group_ranks(gather_bytes(*control_, complaint, *this));
  if (complaints.empty()) return;
  is_in_step_ = true;
  watchdog_->progress().log.raise<DesyncError>(
      "calls", cat("the sizes in ", call.name, " do not match.\n", format_by_rank(complaints, "  "),
                   "Nothing was exchanged. Each rank must expect what the others send it."));
}

void BackendCommunicator::run(CollectiveOp collective) {
  executor_.start(std::move(collective));
  try {
    executor_.finish(*this);
  } catch (...) {
    executor_.abandon();
    throw;
  }
}

void BackendCommunicator::pass_on(const std::function<std::unique_ptr<Work>()>& start) {
  std::unique_ptr<Work> work;
  std::exception_ptr refusal;
  std::string reason;
  try {
    work = start();
  } catch (const std::exception& error) {
    refusal = std::current_exception();
    reason = error.what();
  }
  if (!all_say(work ? 1 : 0)) {
    const auto reasons = gather_bytes(*control_, reason.substr(0, reason.find('\n')), *this);
    watchdog_->progress().log.raise<DesyncError>(
        "calls",
        cat("Gloo refused a collective on some ranks, and began it on the others.\n",
            format_by_rank(group_ranks(reasons), "  "), "Correct those ranks' arguments."));
  }
  if (refusal) {
    is_in_step_ = true;
    std::rethrow_exception(refusal);
  }
  work->wait(*this);
}

}  // namespace instep
