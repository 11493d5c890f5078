#include "transport/hierarchical/hierarchical_control.h"

#include <utility>

namespace instep {
namespace {

constexpr size_t kBoardBytes = size_t{512} << 10;
// A round takes a trip over the network, whose threads need the core.
constexpr Seconds kVigilance = 1e-4;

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

struct RelayedMailbox::Board {
  Bell bell;
  std::atomic<uint64_t> round;
  std::atomic<bool> has_failed;
  char failure[1024];
  char messages[kBoardBytes];
};

size_t RelayedMailbox::bytes_for(const Hosts& hosts) {
  return sizeof(Board) + ShmMailbox::bytes_for(hosts.local_size());
}

RelayedMailbox::RelayedMailbox(const std::shared_ptr<std::byte>& memory, Hosts hosts,
                               std::unique_ptr<Mailbox> between_hosts)
    : hosts_(std::move(hosts)),
      board_(memory, reinterpret_cast<Board*>(memory.get())),
      between_hosts_(std::move(between_hosts)),
      local_({memory, memory.get() + sizeof(Board)}, hosts_.local_rank(), hosts_.local_size()) {
  if (between_hosts_) relay_ = std::thread([this] { relay(); });
}

RelayedMailbox::~RelayedMailbox() {
  if (!relay_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  relay_.join();
}

size_t RelayedMailbox::capacity() const {
  return std::min(local_.capacity(), kBoardBytes / size());
}

void RelayedMailbox::post(std::string_view message) {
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

bool RelayedMailbox::poll() {
  return board_->round.load() == round_ || board_->has_failed.load();  // acquires the board
}

std::string RelayedMailbox::collect(Waiter& waiter) {
  board_->bell.wait([this] { return poll(); }, waiter, kVigilance);
  if (board_->round.load() != round_) waiter.failed(board_->failure);
  return {board_->messages, length_ * size()};
}

void RelayedMailbox::relay() {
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
    std::string_view(error.what()).copy(board_->failure, sizeof board_->failure - 1);
    board_->has_failed.store(true);  // releases the text
    board_->bell.ring();
  }
}

void RelayedMailbox::publish(size_t length, Waiter& waiter) {
  const size_t stride = length * hosts_.most_ranks();
  std::string ours = local_.collect(waiter);
  ours.resize(stride);
  between_hosts_->post(ours);
  const std::string all = between_hosts_->collect(waiter);
  for (int host = 0; host < hosts_.count(); ++host) {
    size_t from = stride * host;
    for (const int rank : hosts_.members()[host]) {
      from += all.copy(board_->messages + (length * rank), length, from);
    }
  }
  board_->round.fetch_add(1);  // releases the messages
  board_->bell.ring();
}

}  // namespace instep
