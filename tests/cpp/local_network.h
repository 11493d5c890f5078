// A Network between hosts that are threads. The last to arrive completes each collective.
#pragma once

#include <cstring>
#include <map>
#include <mutex>

#include "transport/hierarchical/hierarchical_algorithm.h"

namespace instep {

struct Wires {
  struct Meeting {
    std::map<int, Network::Buffer> buffers;  // by host
    std::vector<std::function<void()>> callbacks;
    std::atomic<bool> is_done = false;
  };

  std::mutex mutex;
  std::map<std::pair<int, int>, Meeting> meetings;  // by carrier and number
  size_t bytes = 0;
};

class LocalNetwork final : public Network {
 public:
  LocalNetwork(Wires& wires, Hosts hosts) : wires_(wires), hosts_(std::move(hosts)) {}

  std::unique_ptr<Pending> reduce(const Buffer& buffer, size_t bytes, Number number,
                                  Op op) override {
    return meet(buffer, bytes, number, op, std::nullopt);
  }
  std::unique_ptr<Pending> broadcast(const Buffer& buffer, size_t bytes, int host) override {
    return meet(buffer, bytes, Number::kUInt8, Op::kOr, host);
  }

 private:
  struct Ticket final : Pending {
    Ticket(Wires& on, Wires::Meeting& of) : wires(on), meeting(of) {}
    bool is_done() override { return meeting.is_done; }
    void wait(Waiter&) override {}
    void then(std::function<void()> callback) override {
      const std::scoped_lock lock(wires.mutex);
      meeting.is_done ? callback() : meeting.callbacks.push_back(std::move(callback));
    }

    Wires& wires;
    Wires::Meeting& meeting;
  };

  std::unique_ptr<Pending> meet(const Buffer& buffer, size_t bytes, Number number, Op op,
                                std::optional<int> root) {
    const std::scoped_lock lock(wires_.mutex);
    wires_.bytes += bytes;
    Wires::Meeting& meeting = wires_.meetings[{hosts_.local_rank(), issued_++}];
    meeting.buffers[hosts_.host_of(hosts_.rank())] = buffer;
    if (std::ssize(meeting.buffers) == hosts_.count()) {
      std::vector<Term> terms;
      for (const auto& [host, theirs] : meeting.buffers) {
        if (root.value_or(host) == host) terms.push_back({theirs.get(), 1});
      }
      kernels().combine({number, op, terms.data(), terms.size(), 1, buffer.get(), nullptr, bytes});
      for (const auto& [host, theirs] : meeting.buffers)
        std::memmove(theirs.get(), buffer.get(), bytes);
      meeting.is_done = true;
      for (const auto& callback : meeting.callbacks) callback();
    }
    return std::make_unique<Ticket>(wires_, meeting);
  }

  Wires& wires_;
  const Hosts hosts_;
  int issued_ = 0;
};

}  // namespace instep
