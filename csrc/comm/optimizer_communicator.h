#pragma once

#include "comm/communicator.h"

namespace instep {

// A sharded optimizer's connection to its peers. All members but `begin` and `end` are collective,
// and once one has thrown they all refuse. For one thread at a time.
class OptimizerCommunicator {
 public:
  explicit OptimizerCommunicator(std::shared_ptr<Communicator> comm);
  OptimizerCommunicator(const OptimizerCommunicator&) = delete;
  OptimizerCommunicator& operator=(const OptimizerCommunicator&) = delete;
  ~OptimizerCommunicator() { comm_->watchdog().leave("dropped the optimizer"); }

  // Around one of the optimizer's methods, which errors then name. `devices` hold its parameters.
  void begin(std::string call, const std::vector<c10::Device>& devices);
  void end() { comm_->watchdog().progress().steps.fetch_add(1); }

  // All ranks' messages or, in a single round, nothing if they are equal.
  std::vector<std::string> compare(const std::string& message);
  // After a `compare`, gives every rank each owner's values of its tensors.
  void broadcast(const std::vector<Tensors>& by_owner);

 private:
  void communicate(const std::function<void()>& exchange);

  const std::shared_ptr<Communicator> comm_;
  std::string call_;
  Headers compared_;
  std::optional<Diagnosis> fatal_error_;
};

}  // namespace instep
