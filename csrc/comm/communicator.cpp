#include "comm/communicator.h"

#include <ATen/record_function.h>

#include <algorithm>

namespace instep {
namespace {

struct Wording {
  const char* subject;
  const char* dropped;
  const char* interrupted;
};

const Wording& wording_for(Holder holder) {
  static constexpr Wording kByHolder[] = {
      {"wrapper", "dropped the wrapper", "was interrupted, or its hook raised"},
      {"optimizer", "dropped the optimizer", "was interrupted"},
      {"process group", "dropped its process group", "was interrupted"},
      {"loop", "left its loop", "was interrupted"}};
  return kByHolder[static_cast<size_t>(holder)];
}

// Of the whole process, since whichever communicator notices a loss says what can be saved.
std::atomic<int> sharded_optimizers = 0;
std::atomic<int> partial_updates = 0;

}  // namespace

Communicator::~Communicator() {
  set_updating(false);
  if (!is_connected()) return;
  if (holder_ == Holder::kOptimizer) --sharded_optimizers;
  watchdog().set_wording({}, {});
  watchdog().leave(wording_for(holder_).dropped);
}

void Communicator::run(const std::function<void()>& exchange) {
  refuse_if_broken();
  if (!is_connected()) {
    connection_ = connect_();
    pid_ = getpid();
    progress().thread = pthread_self();  // another thread may have made the connection
    counter_.emplace(connection_.address, std::shared_ptr<std::atomic<uint64_t>>(
                                              connection_.watchdog, &progress().collectives));
    watchdog().set_wording([this] { return describe_call_ ? describe_call_() : ""; },
                           [this] { return advise_on_saving(); });
    if (holder_ == Holder::kOptimizer) ++sharded_optimizers;
    use_devices(std::exchange(devices_, {}));
  }
  const InExchange activity(progress());
  try {
    exchange();
  } catch (const Recoverable&) {
    throw;
  } catch (...) {
    fail(std::current_exception());
    throw;
  }
}

void Communicator::fail(const std::exception_ptr& cause, std::string how) {
  if (is_broken()) return;
  try {
    std::rethrow_exception(cause);
  } catch (const Error& error) {
    fatal_error_ = {.is_loss = dynamic_cast<const PeerLostError*>(&error) != nullptr,
                    .message = error.what()};
  } catch (...) {
    how = wording_for(holder_).interrupted;
    fatal_error_ = {.message = cat("it ", how, " in the middle of an exchange.")};
  }
  if (!is_connected()) return;
  has_stray_writes_ = !transports().abandon();
  if (!watchdog().is_stopped()) watchdog().leave(how);
}

void Communicator::refuse_if_broken() const {
  const char* subject = wording_for(holder_).subject;
  if (is_connected() && getpid() != pid_) {
    log_.raise("fork", cat("a forked process cannot use its parent's ", subject, "."));
  }
  if (!fatal_error_) return;
  const std::string message =
      cat("this ", subject, " cannot go on after an earlier error: ", fatal_error_->message);
  if (fatal_error_->is_loss) log_.raise<PeerLostError>("broken", message);
  log_.raise<DesyncError>("broken", message);
}

void Communicator::use_devices(std::span<const c10::Device> devices) {
  if (!counter_) return devices_.assign(devices.begin(), devices.end());
  DeviceKinds shared;
  for (const c10::Device device : devices) {
    if (!device.is_cpu()) users_streams_.add_current_and_default(device);
    (device.is_cpu() ? shared.cpu : shared.accelerator) |= !transports().of(device).is_private();
  }
  if (std::exchange(shared_kinds_, shared) != shared) counter_->set_kinds(shared);
  if (shared.accelerator) watchdog().poll_liveness();
}

void Communicator::post(std::string_view message) {
  progress().rounds.fetch_add(1);
  connection_.control->post(message);
}

void Communicator::post_header(Header header) {
  header.collectives = static_cast<uint32_t>(progress().collectives);
  post(encode(header));
}

Headers Communicator::collect_headers(Waiter& waiter) {
  RECORD_USER_SCOPE("instep::wait_for_ranks");
  return records_in<Header>(collect(waiter));
}

Headers Communicator::exchange(const Header& header) {
  post_header(header);
  return collect_headers(watchdog());
}

std::vector<std::string> Communicator::agree(uint64_t digest,
                                             const std::function<std::string()>& describe) {
  agreed_ = exchange({.detail = digest});
  if (all_equal(agreed_, &Header::detail)) return {};
  return gather_bytes(*this, describe(), watchdog());
}

void Communicator::require_equal_collectives(const Headers& headers) {
  if (all_equal(headers, &Header::collectives)) return;
  const uint32_t fewest = std::ranges::min(headers, {}, &Header::collectives).collectives;
  const uint32_t extra = headers[rank()].collectives - fewest;
  std::string mine = count_of(fewest + extra, "collective");
  if (extra > 0 && counter_) mine += cat(", the last being ", counter_->latest());
  const std::vector<RankGroup> groups = group_ranks(gather_bytes(*this, mine, watchdog()));
  Ranks ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (headers[rank].collectives != fewest) ranks.push_back(rank);
  }
  log_.raise<DesyncError>(
      "stray",
      cat(name_ranks(ranks),
          " issued a collective that other ranks did not, so it would pair with "
          "instep's own.\n",
          format_by_rank(groups, "  "),
          "These are counted on the wrapper's process group, since the model was wrapped. Every\n"
          "rank must call the same collectives: look for one under a condition such as\n"
          "`if rank == 0`."),
      {{"ranks", ranks}});
}

void Communicator::set_updating(bool is_updating) {
  if (std::exchange(is_updating_, is_updating) != is_updating)
    partial_updates += is_updating ? 1 : -1;
}

std::string Communicator::advise_on_saving() const {
  constexpr const char* kStateIsGone =
      "That rank's part of a sharded optimizer's state is gone, so OSS.state_dict() would raise.\n";
  if (partial_updates > 0) {
    return cat(
        kStateIsGone,
        "The parameters were only partly updated, and may differ between ranks. Do not save\n"
        "them. Restart the job from its last checkpoint.");
  }
  const std::string advice(advise_on_device());
  if (sharded_optimizers == 0) return advice.empty() ? kCanStillSave : advice;
  return kStateIsGone + (advice.empty()
                             ? "The parameters are whole, and can be saved; then restart the job."
                             : advice);
}

// The host runs ahead of its device, which may hold collectives that the lost rank never ran.
std::string_view Communicator::advise_on_device() const {
  constexpr Seconds kComputeLimit = 2;
  constexpr Seconds kCollectiveLimit = 0.2;
  if (users_streams_.streams().empty()) return "";
  if (!users_streams_.become_idle(kComputeLimit)) {
    return "This process's device is waiting for that rank, so reading a tensor from it would "
           "hang.\n"
           "Restart the job from its last checkpoint.";
  }
  if (!has_hook_in_flight_ && transports().accelerator->becomes_idle(kCollectiveLimit)) return "";
  return "A collective on this process's device is waiting for that rank. The parameters are "
         "whole\n"
         "and can be copied to the CPU, as torch.save does, but whatever waits for the whole "
         "device\n"
         "will hang. Then restart the job.";
}

}  // namespace instep
