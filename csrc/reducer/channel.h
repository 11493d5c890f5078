#pragma once

#include <unistd.h>

#include "reducer/header.h"
#include "reducer/replica.h"
#include "transport/mailbox.h"
#include "transport/transport.h"
#include "watch/vigil.h"

namespace instep {

// One wrapper's own line to its twins on the other ranks, so that nothing of one wrapper's can pair
// with another's. As a Mailbox, it counts its rounds for the watch. Not thread safe.
class Channel final : public Mailbox {
 public:
  Channel(std::unique_ptr<Mailbox> mailbox, std::unique_ptr<Transport> transport,
          std::shared_ptr<Vigil> vigil, Log log)
      : mailbox_(std::move(mailbox)),
        transport_(std::move(transport)),
        vigil_(std::move(vigil)),
        log_(std::move(log)) {}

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

  void post_header(const Header& header) { post(encode(header)); }
  Headers collect_headers(Waiter& waiter) { return records_in<Header>(collect(waiter)); }
  Headers collect_headers() { return collect_headers(*vigil_); }
  template <typename T>
  std::vector<T> gather(const T& mine) {
    return instep::gather(*this, mine, *vigil_);
  }

  // Whether the exchange that these headers open can go ahead without `settle`.
  bool is_agreed(const Headers& headers) const;
  // Returns if it can go ahead. Otherwise all ranks throw the same MismatchError, after which the
  // channel is still good, or DesyncError.
  void settle(const Headers& headers, const Replica& replica);
  // Opens an exchange: posts, collects and settles.
  Headers meet(const Header& header, const Replica& replica);

 private:
  const std::unique_ptr<Mailbox> mailbox_;
  const std::unique_ptr<Transport> transport_;
  const std::shared_ptr<Vigil> vigil_;
  const Log log_;
  const pid_t pid_ = getpid();

  // The ranks' model digests, when they last proved to differ only in names.
  std::optional<uint64_t> tolerated_;
};

}  // namespace instep
