#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "transport/hosts.h"
#include "transport/shm/shm_control.h"

namespace instep {

// A ControlChannel for many hosts. Ranks post in their host's shared memory. On each host's first
// rank, a relay thread all-gathers the hosts' messages, and writes them to a results area that the
// host's ranks read. It is a thread so that a round ends whatever that rank is busy with.
//
// One results area is enough: the next round cannot end before every rank has posted, and so has
// read the last.
class HierarchicalControl final : public ControlChannel {
 public:
  static size_t bytes_for(const Hosts& hosts);

  // `memory` is `bytes_for(hosts)` zeroed bytes, the same for the ranks of a host. Only a host's
  // first rank needs `between_hosts`, whose ranks are the hosts.
  HierarchicalControl(const std::shared_ptr<std::byte>& memory, Hosts hosts,
                      std::unique_ptr<ControlChannel> between_hosts);
  ~HierarchicalControl() override;

  int rank() const override { return hosts_.rank(); }
  int size() const override { return hosts_.size(); }
  size_t capacity() const override;
  void post(std::string_view message) override;
  bool poll() override;
  std::string collect(Waiter& waiter) override;

 private:
  struct Results;

  void relay();
  void publish(size_t length, Waiter& waiter);

  const Hosts hosts_;
  const std::shared_ptr<Results> results_;
  const std::unique_ptr<ControlChannel> between_hosts_;
  ShmControl local_;  // the relay's, if there is one

  uint64_t round_ = 0;
  size_t length_ = 0;

  std::mutex mutex_;  // guards the next
  std::optional<std::string> posted_;
  std::condition_variable changed_;
  std::atomic<bool> quit_ = false;
  std::thread relay_;
};

}  // namespace instep
