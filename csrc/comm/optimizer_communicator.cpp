#include "comm/optimizer_communicator.h"

#include "base/digest.h"
#include "comm/broadcast.h"
#include "monitor/fatal_error.h"

namespace instep {

OptimizerLine::OptimizerLine(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {
  channel_->vigil().serve_collectives([this] { return call_; });
}

void OptimizerLine::begin(std::string call, const std::vector<c10::Device>& devices) {
  call_ = std::move(call);
  channel_->use_devices(devices);
}

std::vector<std::string> OptimizerLine::compare(const std::string& message) {
  std::vector<std::string> all;
  communicate([&] {
    channel_->post_header({.detail = digest_of(message, message.size())});
    compared_ = channel_->collect_headers();
    if (all_equal(compared_, &Header::detail)) return;
    all = gather_bytes(*channel_, message, channel_->vigil());
  });
  return all;
}

void OptimizerLine::broadcast(const std::vector<Tensors>& by_owner) {
  communicate([&] {
    channel_->require_equal_collectives(compared_);
    broadcast_from_each(*channel_, by_owner);
  });
}

void OptimizerLine::communicate(const std::function<void()>& exchange) {
  if (channel_->is_inherited()) {
    channel_->log().raise("fork", "a forked process cannot use its parent's sharded optimizer.");
  }
  if (breakdown_) refuse_after(*breakdown_, "optimizer", channel_->log());
  Station& station = channel_->vigil().station();
  station.place = Place::kExchange;
  try {
    exchange();
  } catch (...) {
    breakdown_ = breakdown_from(std::current_exception(), "was interrupted");
    channel_->transport().abandon();
    channel_->vigil().leave("met an error, or was interrupted");
    throw;
  }
  station.place = Place::kOutside;
}

}  // namespace instep
