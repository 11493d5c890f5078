#include "reducer/channel.h"

#include <algorithm>

#include "kernels/digest.h"

namespace instep {
namespace {

uint64_t digest_of_models(const Headers& headers) {
  uint64_t state = 0;
  for (const Header& header : headers) state = mix(state, header.model);
  return state;
}

// A step checks later: ranks whose graphs differ may begin it on either side of a collective.
bool moves_tensors_at_once(Purpose purpose) {
  return purpose == Purpose::kShareState || purpose == Purpose::kBuffers ||
         purpose == Purpose::kSecondOrder;
}

}  // namespace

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

bool Channel::is_agreed(const Headers& headers) const {
  const Purpose purpose = headers[leader_of(headers)].purpose;
  const bool copies_buffers = purpose == Purpose::kBuffers || purpose == Purpose::kShareState;
  return have_one_purpose(headers) && (!copies_buffers || all_equal(headers, &Header::buffers)) &&
         (all_equal(headers, &Header::model) || tolerated_ == digest_of_models(headers));
}

void Channel::settle(const Headers& headers, const Replica& replica) {
  if (is_agreed(headers)) return;
  Manifest manifest = replica.manifest();
  if (!have_one_purpose(headers)) {
    // One rank has run a forward more, so buffers that grow in forward differ as a mere symptom.
    for (TensorEntry& buffer : manifest.buffers) buffer.sizes = buffer.strides = {};
  }
  const Comparison comparison = require_same(*this, manifest, *vigil_, log_);
  if (!have_one_purpose(headers)) {
    log_.raise<DesyncError>("purpose", describe_purposes(headers, vigil_->station().steps));
  }
  if (!tolerated_) warn_of_names(comparison, log_);
  tolerated_ = digest_of_models(headers);
}

Headers Channel::meet(const Header& header, const Replica& replica) {
  post_header(header);
  Headers headers = collect_headers();
  settle(headers, replica);
  if (moves_tensors_at_once(headers[leader_of(headers)].purpose)) {
    require_equal_collectives(headers);
  }
  return headers;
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
