// PeerMonitors between ranks that are threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <numeric>

#include "monitor/peer_monitor.h"

namespace instep {

struct Queues {
  explicit Queues(int size) : changed(size), boxes(size), closed(size) {}

  std::mutex mutex;
  std::vector<std::condition_variable> changed;
  std::vector<std::deque<std::string>> boxes;
  std::vector<bool> closed;
};

class LocalChannel final : public PeerChannel {
 public:
  LocalChannel(std::shared_ptr<Queues> post, int rank) : post_(std::move(post)), rank_(rank) {}

  bool send(int rank, const std::string& message) override {
    const std::scoped_lock lock(post_->mutex);
    post_->boxes[rank].push_back(message);
    post_->changed[rank].notify_all();
    return !post_->closed[rank];
  }
  std::optional<std::string> receive() override {
    std::unique_lock lock(post_->mutex);
    auto& box = post_->boxes[rank_];
    post_->changed[rank_].wait(lock, [&] { return post_->closed[rank_] || !box.empty(); });
    if (post_->closed[rank_]) return std::nullopt;
    std::string message = std::move(box.front());
    box.pop_front();
    return message;
  }
  bool has_delivered(int rank) {
    const std::scoped_lock lock(post_->mutex);
    return post_->boxes[rank].empty();
  }
  void close() override {
    const std::scoped_lock lock(post_->mutex);
    post_->closed[rank_] = true;
    post_->changed[rank_].notify_all();
  }

 private:
  const std::shared_ptr<Queues> post_;
  const int rank_;
};

struct Saving final : Interpreter {
  StackInfo sample_stack(uint64_t) override { return {.stack = "in save_checkpoint"}; }
  void check_interrupt(bool) override {}
};

inline std::shared_ptr<PeerMonitor> local_monitor(const std::shared_ptr<Queues>& queues, int rank) {
  std::vector<PeerLinks> links(1);
  links[0] = {std::make_unique<LocalChannel>(queues, rank), std::vector<int>(queues->boxes.size())};
  std::iota(links[0].ranks.begin(), links[0].ranks.end(), 0);
  return PeerMonitor::start(rank, std::vector<ProcessInfo>(queues->boxes.size(), {"node", 1}),
                            std::move(links), std::make_shared<Saving>());
}

}  // namespace instep
