#include "transport/hierarchical/bruck_control.h"

#include <algorithm>
#include <utility>

namespace instep {

BruckControl::~BruckControl() {
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  changed_.notify_all();
  peers_->close();
  thread_.join();
}

void BruckControl::post(std::string_view message) {
  {
    const std::scoped_lock lock(mutex_);
    posted_ = message;
  }
  changed_.notify_all();
}

bool BruckControl::poll() {
  const std::scoped_lock lock(mutex_);
  return gathered_ || failure_;
}

std::string BruckControl::collect(Waiter& waiter) {
  const Seconds since = now();
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::duration<double>(kTick),
                      [this] { return gathered_ || failure_; });
    if (auto all = std::exchange(gathered_, std::nullopt)) return std::move(*all);
    const std::optional<std::string> failure = failure_;
    lock.unlock();
    failure ? waiter.failed(*failure) : waiter.still_waiting(since);
  }
}

void BruckControl::serve() {
  try {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return posted_ || quit_; });
      std::optional<std::string> mine = std::exchange(posted_, std::nullopt);
      if (!mine) return;
      lock.unlock();
      std::string all = all_gather(std::move(*mine));
      lock.lock();
      gathered_ = std::move(all);
      changed_.notify_all();
    }
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    failure_ = error.what();
    changed_.notify_all();
  }
}

std::string BruckControl::all_gather(std::string mine) const {
  const size_t length = mine.size();
  std::string all = std::move(mine);  // from this rank's message on, in rank order
  for (int held = 1; held < size_; held *= 2) {
    const auto wanted = std::string_view(all).substr(0, std::min(held, size_ - held) * length);
    all += peers_->send_receive(wanted, (rank_ + size_ - held) % size_, (rank_ + held) % size_);
  }
  std::ranges::rotate(all, all.end() - static_cast<ptrdiff_t>(rank_ * length));
  return all;
}

}  // namespace instep
