#include "backend/backend_communicator.h"

#include <algorithm>

namespace instep {

Line::Line(std::unique_ptr<Mailbox> mailbox, std::unique_ptr<Engine> engine,
           std::shared_ptr<Vigil> vigil)
    : mailbox_(std::move(mailbox)),
      vigil_(std::move(vigil)),
      driver_(std::move(engine), /*use_worker=*/false) {
  vigil_->serve_collectives([this] { return call_->describe(); });
}

Line::~Line() {
  vigil_->leave("dropped its process group");
}

void Line::still_waiting(Seconds since) {
  if (is_stopped_) throw Error("the process group was shut down in the middle of a collective.");
  vigil_->still_waiting(since);
}

void Line::perform(const Call& call, const std::function<void()>& move) {
  if (breakdown_) refuse_after(*breakdown_, "process group", vigil_->station().log);
  if (is_stopped_) throw Error("the process group has been shut down.");
  Station& station = vigil_->station();
  const auto finish = [&] {
    station.place = Place::kOutside;
    station.steps.fetch_add(1);
  };
  station.place = Place::kExchange;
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
      breakdown_ = breakdown_from(std::current_exception(), "was interrupted");
      if (!is_stopped_) vigil_->leave("met an error, or was interrupted");
    }
    throw;
  }
  finish();
}

bool Line::all_say(uint64_t word) {
  vigil_->station().rounds.fetch_add(1);
  mailbox_->post(encode(word));
  return std::ranges::count(records_in<uint64_t>(mailbox_->collect(*this)), word) == size();
}

void Line::agree(const Call& call) {
  const Station& station = vigil_->station();
  if (!all_say(call.digest())) {
    const std::vector<std::string> calls = gather_bytes(*mailbox_, call.describe(), *this);
    is_in_step_ = true;
    station.log.raise<DesyncError>("calls", describe_calls(calls, station.steps + 1),
                                   {{"ranks", odd_ranks(factions_of(calls))}});
  }
  if (call.problem.empty()) return;
  is_in_step_ = true;
  station.log.raise("argument", cat("all ranks called ", call.describe(), "."));
}

// Gloo would end the process that receives more than it expects.
void Line::match_amounts(const Call& call) {
  const auto sends = gather(*mailbox_, call.sends, *this);
  std::string complaint;
  for (int from = 0; from < size() && complaint.empty(); ++from) {
    if (const int64_t sent = sends[from][rank()]; sent != call.expects[from]) {
      complaint = cat("expects ", count_of(call.expects[from], "element"), " from rank ", from,
                      ", which sends ", sent);
    }
  }
  const std::vector<Faction> complaints = factions_of(gather_bytes(*mailbox_, complaint, *this));
  if (complaints.empty()) return;
  is_in_step_ = true;
  vigil_->station().log.raise<DesyncError>(
      "calls", cat("the sizes in ", call.name, " do not match.\n", tabulate(complaints, "  "),
                   "Nothing was exchanged. Each rank must expect what the others send it."));
}

void Line::exchange(Exchange exchange) {
  driver_.start(std::move(exchange));
  try {
    driver_.finish(*this);
  } catch (...) {
    driver_.abandon();
    throw;
  }
}

void Line::pass_on(const std::function<std::unique_ptr<Pending>()>& start) {
  std::unique_ptr<Pending> pending;
  std::exception_ptr refusal;
  std::string reason;
  try {
    pending = start();
  } catch (const std::exception& error) {
    refusal = std::current_exception();
    reason = error.what();
  }
  if (!all_say(pending ? 1 : 0)) {
    const auto reasons = gather_bytes(*mailbox_, reason.substr(0, reason.find('\n')), *this);
    vigil_->station().log.raise<DesyncError>(
        "calls", cat("Gloo refused a collective on some ranks, and began it on the others.\n",
                     tabulate(factions_of(reasons), "  "), "Correct those ranks' arguments."));
  }
  if (refusal) {
    is_in_step_ = true;
    std::rethrow_exception(refusal);
  }
  pending->wait(*this);
}

}  // namespace instep
