#include "comm/optimizer_communicator.h"

#include "base/digest.h"
#include "comm/broadcast.h"
#include "monitor/fatal_error.h"

namespace instep {

OptimizerCommunicator::OptimizerCommunicator(std::shared_ptr<Communicator> comm)
    : comm_(std::move(comm)) {
  comm_->watchdog().serve_collectives([this] { return call_; });
}

void OptimizerCommunicator::begin(std::string call, const std::vector<c10::Device>& devices) {
  call_ = std::move(call);
  comm_->use_devices(devices);
}

std::vector<std::string> OptimizerCommunicator::compare(const std::string& message) {
  std::vector<std::string> all;
  communicate([&] {
    comm_->post_header({.detail = digest_of(message, message.size())});
    compared_ = comm_->collect_headers();
    if (all_equal(compared_, &Header::detail)) return;
    all = gather_bytes(*comm_, message, comm_->watchdog());
  });
  return all;
}

void OptimizerCommunicator::broadcast(const std::vector<Tensors>& by_owner) {
  communicate([&] {
    comm_->require_equal_collectives(compared_);
    broadcast_from_each(*comm_, by_owner);
  });
}

void OptimizerCommunicator::communicate(const std::function<void()>& exchange) {
  if (comm_->is_inherited()) {
    comm_->log().raise("fork", "a forked process cannot use its parent's sharded optimizer.");
  }
  if (fatal_error_) refuse_after(*fatal_error_, "optimizer", comm_->log());
  LiveProgress& progress = comm_->watchdog().progress();
  progress.activity = Activity::kExchange;
  try {
    exchange();
  } catch (...) {
    fatal_error_ = fatal_error_from(std::current_exception(), "was interrupted");
    comm_->transport().abandon();
    comm_->watchdog().leave("met an error, or was interrupted");
    throw;
  }
  progress.activity = Activity::kOutside;
}

}  // namespace instep
