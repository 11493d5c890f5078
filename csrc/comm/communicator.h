#pragma once

#include <unistd.h>

#include "comm/collective_counts.h"
#include "comm/header.h"
#include "monitor/watchdog.h"
#include "transport/c10d/group.h"
#include "transport/device/streams.h"
#include "transport/transport.h"

namespace instep {

struct Connection {
  std::unique_ptr<ControlChannel> control;
  Transports transports;
  std::shared_ptr<Watchdog> watchdog;
  std::shared_ptr<Group> users;   // the user's own process group
  const void* address = nullptr;  // of the c10d object behind it
};

// One holder's private connection to its peers, so that its traffic cannot pair with another's. Its
// headers therefore need no wrapper or step number. Its members are fixed: for other members, make
// another. Once an exchange has failed with the ranks out of step, every later one throws at once.
// Not thread safe.
class Communicator final : public ControlChannel {
 public:
  // `connect` is collective, and is called by the first `run`.
  Communicator(Holder holder, Log log, std::function<Connection()> connect)
      : holder_(holder), log_(std::move(log)), connect_(std::move(connect)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() override;

  // Collective. An exception from `exchange` becomes the fatal error, unless it is Recoverable.
  void run(const std::function<void()>& exchange);
  // Makes `cause` the fatal error, gives up all collectives and tells the other ranks that
  // this one did `how`, if it is one of our errors.
  void fail(const std::exception_ptr& cause, std::string how = "met an error");
  void refuse_if_broken() const;
  bool is_broken() const { return fatal_error_.has_value(); }
  // After `fail`: whether a collective may yet write to its tensors.
  bool has_stray_writes() const { return has_stray_writes_; }
  bool is_connected() const { return counter_.has_value(); }
  const Log& log() const { return log_; }

  // Says which devices the coming exchanges use, on the calling thread's streams. All ranks must do
  // so at the same points.
  void use_devices(std::span<const c10::Device> devices);
  // Of those devices, the ones whose tensors travel on a backend that the user's code shares.
  DeviceKinds shared_kinds() const { return shared_kinds_; }
  uint64_t collectives_on_group() const { return counter_ ? counter_->all() : 0; }
  // Whether a communication hook has started collectives that the current streams do not wait for.
  void set_hook_in_flight(bool in_flight) { has_hook_in_flight_ = in_flight; }
  // Whether an optimizer has changed parameters that it has yet to gather. A failure leaves it set.
  void set_updating(bool is_updating);
  // Names the holder's call in progress. Messages then count such calls, and not steps.
  void set_call(std::function<std::string()> describe) { describe_call_ = std::move(describe); }

  // The rest needs a connection.

  int rank() const override { return connection_.control->rank(); }
  int size() const override { return connection_.control->size(); }
  const Transports& transports() const { return connection_.transports; }
  Watchdog& watchdog() const { return *connection_.watchdog; }
  LiveProgress& progress() const { return watchdog().progress(); }
  const Group& users_group() const { return *connection_.users; }

  // As a ControlChannel, it counts the rounds for the watchdog.
  size_t capacity() const override { return connection_.control->capacity(); }
  void post(std::string_view message) override;
  bool poll() override { return connection_.control->poll(); }
  std::string collect(Waiter& waiter) override { return connection_.control->collect(waiter); }

  // One round of headers. Posting fills in the count of the user's collectives.
  void post_header(Header header);
  Headers collect_headers(Waiter& waiter);
  Headers exchange(const Header& header);
  template <typename T>
  std::vector<T> gather(const T& mine) {
    return instep::gather(*this, mine, watchdog());
  }
  // Nothing, after a single round, if all ranks' digests are equal. Otherwise all their texts.
  std::vector<std::string> agree(uint64_t digest, const std::function<std::string()>& describe);

  // Before tensors move. Throws DesyncError on all ranks if these headers, or those of the last
  // `agree`, show that a collective of the user's is missing on some. Ours would pair with it.
  void require_equal_collectives(const Headers& headers);
  void require_equal_collectives() { require_equal_collectives(agreed_); }

 private:
  std::string advise_on_saving() const;
  std::string_view advise_on_device() const;

  const Holder holder_;
  const Log log_;
  const std::function<Connection()> connect_;

  Connection connection_;
  pid_t pid_ = 0;  // of the process that connected
  std::optional<GroupCounter> counter_;
  std::optional<Diagnosis> fatal_error_;
  bool has_stray_writes_ = false;
  Headers agreed_;
  std::vector<c10::Device> devices_;
  DeviceKinds shared_kinds_;
  StreamSet users_streams_;
  bool has_hook_in_flight_ = false;
  bool is_updating_ = false;
  std::function<std::string()> describe_call_;
};

}  // namespace instep
