// A Network between hosts that are threads. The last to arrive completes each collective.
#pragma once

#include <cstring>
#include <map>
#include <mutex>

#include "transport/hierarchical/hierarchical_algorithm.h"

namespace instep {

struct Fabric {
  struct Round {
    std::map<int, Network::Buffer> buffers;  // by host
    std::vector<std::function<void()>> callbacks;
    std::atomic<bool> is_done = false;
  };

  std::mutex mutex;
  std::map<std::pair<int, int>, Round> rounds;  // by leader and number
  size_t bytes = 0;
};

class LocalNetwork final : public Network {
 public:
  LocalNetwork(Fabric& fabric, Hosts hosts) : fabric_(fabric), hosts_(std::move(hosts)) {}

  std::unique_ptr<Work> reduce(const Buffer& buffer, size_t bytes, Number number, Op op) override {
    return meet(buffer, bytes, number, op, std::nullopt);
  }
  std::unique_ptr<Work> mean(const Buffer& buffer, size_t bytes, const Weights& by_host) override {
    return meet(buffer, bytes, Number::kFloat16, Op::kSum, std::nullopt, by_host);
  }
  std::unique_ptr<Work> broadcast(const Buffer& buffer, size_t bytes, int host) override {
    return meet(buffer, bytes, Number::kUInt8, Op::kOr, host);
  }

 private:
  struct LocalWork final : Work {
    LocalWork(Fabric& on, Fabric::Round& of) : fabric(on), round(of) {}
    bool is_done() override { return round.is_done; }
    void wait(Waiter&) override {}
    void then(std::function<void()> callback) override {
      const std::scoped_lock lock(fabric.mutex);
      round.is_done ? callback() : round.callbacks.push_back(std::move(callback));
    }

    Fabric& fabric;
    Fabric::Round& round;
  };

  std::unique_ptr<Work> meet(const Buffer& buffer, size_t bytes, Number number, Op op,
                             std::optional<int> root, const Weights& weights = {}) {
    const std::scoped_lock lock(fabric_.mutex);
    fabric_.bytes += bytes;
    Fabric::Round& round = fabric_.rounds[{hosts_.local_rank(), issued_++}];
    round.buffers[hosts_.host_of(hosts_.rank())] = buffer;
    if (std::ssize(round.buffers) == hosts_.count()) {
      std::vector<Term> terms;
      for (const auto& [host, theirs] : round.buffers) {
        const double factor = weights.factors.empty() ? 1 : weights.factors[host];
        if (root.value_or(host) == host) terms.push_back({theirs.get(), factor});
      }
      kernels().combine(
          {number, op, terms.data(), terms.size(), weights.divisor, buffer.get(), nullptr, bytes});
      for (const auto& [host, theirs] : round.buffers)
        std::memmove(theirs.get(), buffer.get(), bytes);
      round.is_done = true;
      for (const auto& callback : round.callbacks) callback();
    }
    return std::make_unique<LocalWork>(fabric_, round);
  }

  Fabric& fabric_;
  const Hosts hosts_;
  int issued_ = 0;
};

}  // namespace instep
