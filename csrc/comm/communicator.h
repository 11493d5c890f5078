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

// One wrapper's private connection to its peers, so that its traffic cannot pair with another
// wrapper's. As a ControlChannel, it counts its rounds for the watchdog. Not thread safe.
class Communicator final : public ControlChannel {
 public:
  // `users` is the user's own process group, and `address` that of the c10d object behind it.
  Communicator(std::unique_ptr<ControlChannel> control, std::unique_ptr<Transport> transport,
               std::shared_ptr<Group> users, const void* address,
               std::shared_ptr<Watchdog> watchdog);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() override { watchdog_->set_advice_on_saving({}); }

  int rank() const override { return control_->rank(); }
  int size() const override { return control_->size(); }
  size_t capacity() const override { return control_->capacity(); }
  void post(std::string_view message) override;
  bool poll() override { return control_->poll(); }
  std::string collect(Waiter& waiter) override { return control_->collect(waiter); }

  // Whether this is a forked child of the process that made the communicator.
  bool is_inherited() const { return getpid() != pid_; }
  Transport& transport() const { return *transport_; }
  Watchdog& watchdog() const { return *watchdog_; }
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
  Headers collect_headers() { return collect_headers(*watchdog_); }
  template <typename T>
  std::vector<T> gather(const T& mine) {
    return instep::gather(*this, mine, *watchdog_);
  }

  // Before tensors move. Throws DesyncError on all ranks if these headers show that a collective of
  // the user's is missing on some, since ours would then pair with it.
  void require_equal_collectives(const Headers& headers);

 private:
  std::string advise_on_saving();

  const std::unique_ptr<ControlChannel> control_;
  const std::unique_ptr<Transport> transport_;
  const std::shared_ptr<Group> users_;
  const std::shared_ptr<Watchdog> watchdog_;
  const Log log_;
  const pid_t pid_ = getpid();

  GroupCounter counter_;
  DeviceKinds shared_kinds_;
  StreamSet users_streams_;
  bool has_hook_in_flight_ = false;
};

}  // namespace instep
