#pragma once

#include "backend/call_signature.h"
#include "monitor/fatal_error.h"
#include "monitor/watchdog.h"
#include "transport/control_channel.h"
#include "transport/shm/executor.h"
#include "transport/work.h"

namespace instep {

// One rank's end of an instep process group: checks each collective against the other ranks', then
// moves its data. For one thread at a time, except for `stop`.
class Line final : public Waiter {
 public:
  Line(std::unique_ptr<Mailbox> mailbox, std::unique_ptr<Engine> engine,
       std::shared_ptr<Vigil> vigil);
  ~Line() override;

  int rank() const { return mailbox_->rank(); }
  int size() const { return mailbox_->size(); }
  Vigil& vigil() const { return *vigil_; }

  // Runs `move` if all ranks made the same, valid, call. If not, all throw and the line is still
  // good. After any other failure it refuses to go on.
  void perform(const Call& call, const std::function<void()>& move);
  // Makes the wait in progress, and all later calls, throw.
  void stop() { is_stopped_ = true; }

  // For `move`.
  void exchange(Exchange exchange);
  // Starts a collective of another backend, and waits for it.
  void pass_on(const std::function<std::unique_ptr<Pending>()>& start);

  void still_waiting(Seconds since) override;
  void failed(const std::string& what) override { vigil_->failed(what); }

 private:
  bool all_say(uint64_t word);
  void agree(const Call& call);
  void match_amounts(const Call& call);

  const std::unique_ptr<Mailbox> mailbox_;
  const std::shared_ptr<Vigil> vigil_;
  Driver driver_;
  std::atomic<bool> is_stopped_ = false;
  const Call* call_ = nullptr;  // during `perform`
  bool is_in_step_ = true;      // with the other ranks, should the current call throw now
  std::optional<Verdict> breakdown_;
};

}  // namespace instep
