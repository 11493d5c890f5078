#pragma once

#include "comm/communicator.h"

namespace instep {

// A sharded optimizer's line to its twins on the other ranks. All members but `begin` and `end` are
// collective, and once one has thrown they all refuse. For one thread at a time.
class OptimizerLine {
 public:
  explicit OptimizerLine(std::shared_ptr<Channel> channel);
  OptimizerLine(const OptimizerLine&) = delete;
  OptimizerLine& operator=(const OptimizerLine&) = delete;
  ~OptimizerLine() { channel_->vigil().leave("dropped the optimizer"); }

  // Around one of the optimizer's methods, which errors then name. `devices` hold its parameters.
  void begin(std::string call, const std::vector<c10::Device>& devices);
  void end() { channel_->vigil().station().steps.fetch_add(1); }

  // All ranks' messages or, in a single round, nothing if they are equal.
  std::vector<std::string> compare(const std::string& message);
  // After a `compare`, gives every rank each owner's values of its tensors.
  void broadcast(const std::vector<Tensors>& by_owner);

 private:
  void communicate(const std::function<void()>& exchange);

  const std::shared_ptr<Channel> channel_;
  std::string call_;
  Headers compared_;
  std::optional<Verdict> breakdown_;
};

}  // namespace instep
