#include "reducer/optimizer_line.h"

#include <algorithm>

#include "kernels/digest.h"
#include "reducer/broadcast.h"
#include "watch/breakdown.h"

namespace instep {

OptimizerLine::OptimizerLine(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {
  channel_->vigil().serve_collectives([this] { return call_; });
}

std::vector<std::string> OptimizerLine::compare(const std::string& message) {
  std::vector<std::string> all;
  communicate([&] {
    const uint64_t digest = digest_of(message, message.size());
    channel_->post(encode(digest));
    const auto digests = records_in<uint64_t>(channel_->collect(channel_->vigil()));
    if (std::ranges::count(digests, digest) == channel_->size()) return;
    all = gather_bytes(*channel_, message, channel_->vigil());
  });
  return all;
}

void OptimizerLine::broadcast(const std::vector<Tensors>& by_owner) {
  communicate([&] { broadcast_from_each(*channel_, by_owner); });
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
