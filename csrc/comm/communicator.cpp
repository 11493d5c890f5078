#include "comm/communicator.h"

#include <algorithm>

namespace instep {

Communicator::Communicator(std::unique_ptr<ControlChannel> control,
                           std::unique_ptr<Transport> transport, std::shared_ptr<Group> users,
                           const void* address, std::shared_ptr<Watchdog> watchdog)
    : control_(std::move(control)),
      transport_(std::move(transport)),
      users_(std::move(users)),
      watchdog_(std::move(watchdog)),
      log_(watchdog_->progress().log),
      counter_(address, {watchdog_, &watchdog_->progress().collectives}) {
  watchdog_->set_advice_on_saving([this] { return advise_on_saving(); });
}

void Communicator::use_devices(std::span<const c10::Device> devices) {
  DeviceKinds shared;
  for (const c10::Device device : devices) {
    if (!device.is_cpu()) users_streams_.add_current_and_default(device);
    (device.is_cpu() ? shared.cpu : shared.accelerator) |= !transport_->is_private(device);
  }
  if (std::exchange(shared_kinds_, shared) != shared) counter_.set_kinds(shared);
}

void Communicator::post_header(Header header) {
  header.collectives = static_cast<uint32_t>(watchdog_->progress().collectives);
  post(encode(header));
}

void Communicator::post(std::string_view message) {
  watchdog_->progress().rounds.fetch_add(1);
  control_->post(message);
}

void Communicator::require_equal_collectives(const Headers& headers) {
  if (all_equal(headers, &Header::collectives)) return;
  const uint32_t fewest = std::ranges::min(headers, {}, &Header::collectives).collectives;
  const uint32_t extra = headers[rank()].collectives - fewest;
  const std::vector<RankGroup> groups =
      group_ranks(gather_bytes(*this,
                               extra == 0 ? count_of(fewest, "collective")
                                          : cat(count_of(fewest + extra, "collective"),
                                                ", the last being ", counter_.latest()),
                               *watchdog_));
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

// The host runs ahead of its device, which may hold collectives that the lost rank never ran.
std::string Communicator::advise_on_saving() {
  constexpr Seconds kComputeLimit = 2;
  constexpr Seconds kCollectiveLimit = 0.2;
  if (users_streams_.streams().empty()) return kCanStillSave;
  if (!users_streams_.become_idle(kComputeLimit)) {
    return "This process's device is waiting for that rank, so reading a tensor from it would "
           "hang.\n"
           "Restart the job from its last checkpoint.";
  }
  if (!has_hook_in_flight_ && transport_->becomes_idle(kCollectiveLimit)) return kCanStillSave;
  return "A collective on this process's device is waiting for that rank. The parameters are "
         "whole\n"
         "and can be copied to the CPU, as torch.save does, but whatever waits for the whole "
         "device\n"
         "will hang. Then restart the job.";
}

}  // namespace instep
