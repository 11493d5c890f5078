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
class BackendCommunicator final : public Waiter {
 public:
  BackendCommunicator(std::unique_ptr<ControlChannel> control, std::unique_ptr<Algorithm> algorithm,
                      std::shared_ptr<Watchdog> watchdog);
  ~BackendCommunicator() override;

  int rank() const { return control_->rank(); }
  int size() const { return control_->size(); }
  Watchdog& watchdog() const { return *watchdog_; }

  // Runs `move` if all ranks made the same, valid, call. If not, all ranks throw and the
  // communicator stays usable. After any other failure, every later call throws.
  void perform(const CallSignature& call, const std::function<void()>& move);
  // Makes the wait in progress, and all later calls, throw.
  void stop() { is_stopped_ = true; }

  // For `move`.
  void run(CollectiveOp collective);
  // Starts a collective of another backend, and waits for it.
  void pass_on(const std::function<std::unique_ptr<Work>()>& start);

  void still_waiting(Seconds since) override;
  void failed(const std::string& what) override { watchdog_->failed(what); }

 private:
  bool all_say(uint64_t word);
  void agree(const CallSignature& call);
  void match_amounts(const CallSignature& call);

  const std::unique_ptr<ControlChannel> control_;
  const std::shared_ptr<Watchdog> watchdog_;
  Executor executor_;
  std::atomic<bool> is_stopped_ = false;
  const CallSignature* call_ = nullptr;  // during `perform`
  bool is_in_step_ = true;  // whether ranks would still be in step if the current call threw now
  std::optional<Diagnosis> fatal_error_;
};

}  // namespace instep
