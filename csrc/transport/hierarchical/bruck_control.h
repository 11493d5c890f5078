#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "transport/control_channel.h"

namespace instep {

// Blocking messages between two ranks.
class PointToPoint {
 public:
  virtual ~PointToPoint() = default;

  // Sends `message` to one rank, and returns one of the same length from another. Throws if a
  // connection fails, or after `close`.
  virtual std::string send_receive(std::string_view message, int to, int from) = 0;
  // From any thread.
  virtual void close() = 0;
};

// A ControlChannel whose round takes ceil(log2(size)) hops, where a ring takes size - 1. It is
// Bruck's all-gather: in each hop a rank passes all that it has to the rank that many places before
// it, and so doubles what it has. A thread makes the hops, whatever the rank is busy with.
class BruckControl final : public ControlChannel {
 public:
  BruckControl(std::unique_ptr<PointToPoint> peers, int rank, int size)
      : peers_(std::move(peers)), rank_(rank), size_(size), thread_([this] { serve(); }) {}
  ~BruckControl() override;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  size_t capacity() const override { return size_t{1} << 20; }
  void post(std::string_view message) override;
  bool poll() override;
  std::string collect(Waiter& waiter) override;

 private:
  void serve();
  std::string all_gather(std::string mine) const;

  const std::unique_ptr<PointToPoint> peers_;
  const int rank_;
  const int size_;

  std::mutex mutex_;  // guards the four below
  std::optional<std::string> posted_;
  std::optional<std::string> gathered_;
  std::optional<std::string> failure_;
  bool quit_ = false;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace instep
