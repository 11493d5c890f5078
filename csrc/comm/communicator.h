#pragma once

#include <unistd.h>

#include "comm/collective_counts.h"
#include "comm/header.h"
#include "model/replica.h"
#include "monitor/watchdog.h"
#include "transport/c10d/group.h"
#include "transport/control_channel.h"
#include "transport/device/streams.h"
#include "transport/transport.h"

namespace instep {

// One wrapper's own line to its twins on the other ranks, so that nothing of one wrapper's can pair
// with another's. As a Mailbox, it counts its rounds for the watch. Not thread safe.
class Channel final : public Mailbox {
 public:
  // `users` is the user's own process group, and `address` that of the c10d object behind it.
  Channel(std::unique_ptr<Mailbox> mailbox, std::unique_ptr<Transport> transport,
          std::shared_ptr<Group> users, const void* address, std::shared_ptr<Vigil> vigil);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() override { vigil_->set_advice_on_saving({}); }

  int rank() const override { return mailbox_->rank(); }
  int size() const override { return mailbox_->size(); }
  size_t capacity() const override { return mailbox_->capacity(); }
  void post(std::string_view message) override;
  bool poll() override { return mailbox_->poll(); }
  std::string collect(Waiter& waiter) override { return mailbox_->collect(waiter); }

  // Whether this is a forked child of the process that made the channel.
  bool is_inherited() const { return getpid() != pid_; }
  Transport& transport() const { return *transport_; }
  Vigil& vigil() const { return *vigil_; }
  const Log& log() const { return log_; }

  const Group& users_group() const { return *users_; }

  // Says which devices the coming exchanges use, on the calling thread's streams. All ranks must do
  // so at the same points.
  void use_devices(std::span<const c10::Device> devices);
  // Of those devices, the ones whose tensors travel on a backend that the user's code shares.
  DeviceKinds shared_kinds() const { return shared_kinds_; }
  uint64_t collectives_on_group() const { return counter_.all(); }
  // Whether a communication hook has started collectives that the current streams do not wait for.
  void set_hook_in_flight(bool in_flight) { has_hook_in_flight_ = in_flight; }

  // Fills in the count of the user's collectives.
  void post_header(Header header);
  Headers collect_headers(Waiter& waiter) { return records_in<Header>(collect(waiter)); }
  Headers collect_headers() { return collect_headers(*vigil_); }
  template <typename T>
  std::vector<T> gather(const T& mine) {
    return instep::gather(*this, mine, *vigil_);
  }

  // Before tensors move. Throws DesyncError on all ranks if these headers show that a collective of
  // the user's is missing on some, since ours would then pair with it.
  void require_equal_collectives(const Headers& headers);

 private:
  std::string advise_on_saving();

  const std::unique_ptr<Mailbox> mailbox_;
  const std::unique_ptr<Transport> transport_;
  const std::shared_ptr<Group> users_;
  const std::shared_ptr<Vigil> vigil_;
  const Log log_;
  const pid_t pid_ = getpid();

  GroupCounter counter_;
  DeviceKinds shared_kinds_;
  StreamSet users_streams_;
  bool has_hook_in_flight_ = false;
};

}  // namespace instep
