#include "transport/hierarchical/hierarchical_control.h"

#include <utility>

namespace instep {
namespace {

// A round takes a trip over the network, whose threads need the core.
constexpr Seconds kYieldTime = 1e-4;

// However many ranks there are, each has room for a cache line, and so for a header.
size_t message_bytes(const Hosts& hosts) {
  return std::max(size_t{512} << 10, kCacheLine * hosts.size());
}

// The relay needs no deadline: the ranks that wait for it have one.
struct UntilQuit final : Waiter {
  explicit UntilQuit(const std::atomic<bool>& flag) : quit(flag) {}
  void still_waiting(Seconds) override {
    if (quit.load()) throw Error("the host's first rank has left.");
  }
  void failed(const std::string& what) override { throw Error(what); }

  const std::atomic<bool>& quit;
};

}  // namespace

struct HierarchicalControl::Results {
  FutexEvent event;
  std::atomic<uint64_t> round;
  std::atomic<bool> has_failed;
  char failure[1024];

  char* messages() { return reinterpret_cast<char*>(this + 1); }
};

size_t HierarchicalControl::bytes_for(const Hosts& hosts) {
  return sizeof(Results) + message_bytes(hosts) + ShmControl::bytes_for(hosts.local_size());
}

HierarchicalControl::HierarchicalControl(const std::shared_ptr<std::byte>& memory, Hosts hosts,
                                         std::unique_ptr<ControlChannel> between_hosts)
    : hosts_(std::move(hosts)),
      results_(memory, reinterpret_cast<Results*>(memory.get())),
      between_hosts_(std::move(between_hosts)),
      local_({memory, memory.get() + sizeof(Results) + message_bytes(hosts_)}, hosts_.local_rank(),
             hosts_.local_size()) {
  if (between_hosts_) relay_ = std::thread([this] { relay(); });
}

HierarchicalControl::~HierarchicalControl() {
  if (!relay_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  relay_.join();
}

size_t HierarchicalControl::capacity() const {
  return std::min(local_.capacity(), message_bytes(hosts_) / size());
}

void HierarchicalControl::post(std::string_view message) {
  ++round_;
  length_ = message.size();
  if (!relay_.joinable()) {
    local_.post(message);
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    posted_ = message;
  }
  changed_.notify_all();
}

bool HierarchicalControl::poll() {
  return results_->round.load() == round_ || results_->has_failed.load();  // acquires the results
}

std::string HierarchicalControl::collect(Waiter& waiter) {
  results_->event.wait([this] { return poll(); }, waiter, kYieldTime);
  if (results_->round.load() != round_) waiter.failed(results_->failure);
  return {results_->messages(), length_ * size()};
}

void HierarchicalControl::relay() {
  UntilQuit waiter(quit_);
  try {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return posted_ || quit_; });
      const std::optional<std::string> message = std::exchange(posted_, std::nullopt);
      lock.unlock();
      if (!message) return;
      local_.post(*message);
      publish(message->size(), waiter);
    }
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(results_->failure, sizeof results_->failure - 1);
    results_->has_failed.store(true);  // releases the text
    results_->event.notify();
  }
}

void HierarchicalControl::publish(size_t length, Waiter& waiter) {
  const size_t stride = length * hosts_.most_ranks();
  std::string ours = local_.collect(waiter);
  ours.resize(stride);
  between_hosts_->post(ours);
  const std::string all = between_hosts_->collect(waiter);
  for (int host = 0; host < hosts_.count(); ++host) {
    size_t from = stride * host;
    for (const int rank : hosts_.members()[host]) {
      from += all.copy(results_->messages() + (length * rank), length, from);
    }
  }
  results_->round.fetch_add(1);  // releases the messages
  results_->event.notify();
}

}  // namespace instep
