#include "comm/communicator.h"

#include <algorithm>

namespace instep {

Channel::Channel(std::unique_ptr<Mailbox> mailbox, std::unique_ptr<Transport> transport,
                 std::shared_ptr<Group> users, const void* address, std::shared_ptr<Vigil> vigil)
    : mailbox_(std::move(mailbox)),
      transport_(std::move(transport)),
      users_(std::move(users)),
      vigil_(std::move(vigil)),
      log_(vigil_->station().log),
      counter_(address, {vigil_, &vigil_->station().collectives}) {
  vigil_->set_advice_on_saving([this] { return advise_on_saving(); });
}

void Channel::use_devices(std::span<const c10::Device> devices) {
  DeviceKinds shared;
  for (const c10::Device device : devices) {
    if (!device.is_cpu()) users_streams_.add_current_and_default(device);
    (device.is_cpu() ? shared.cpu : shared.accelerator) |= !transport_->is_private(device);
  }
  if (std::exchange(shared_kinds_, shared) != shared) counter_.set_kinds(shared);
}

void Channel::post_header(Header header) {
  header.collectives = static_cast<uint32_t>(vigil_->station().collectives);
  post(encode(header));
}

void Channel::post(std::string_view message) {
  vigil_->station().rounds.fetch_add(1);
  mailbox_->post(message);
}

void Channel::require_equal_collectives(const Headers& headers) {
  if (all_equal(headers, &Header::collectives)) return;
  const uint32_t fewest = std::ranges::min(headers, {}, &Header::collectives).collectives;
  const uint32_t extra = headers[rank()].collectives - fewest;
  const std::vector<Faction> factions =
      factions_of(gather_bytes(*this,
                               extra == 0 ? count_of(fewest, "collective")
                                          : cat(count_of(fewest + extra, "collective"),
                                                ", the last being ", counter_.latest()),
                               *vigil_));
  Ranks ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (headers[rank].collectives != fewest) ranks.push_back(rank);
  }
  log_.raise<DesyncError>(
      "stray",
      cat(name_ranks(ranks),
          " issued a collective that other ranks did not, so it would pair with "
          "instep's own.\n",
          tabulate(factions, "  "),
          "These are counted on the wrapper's process group, since the model was wrapped. Every\n"
          "rank must call the same collectives: look for one under a condition such as\n"
          "`if rank == 0`."),
      {{"ranks", ranks}});
}

// The host runs ahead of its device, which may hold collectives that the lost rank never ran.
std::string Channel::advise_on_saving() {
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
