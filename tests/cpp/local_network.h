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
  size_t bytes = 0;                             // sent, by all hosts together
};

class LocalNetwork final : public Network {
 public:
  LocalNetwork(Fabric& fabric, Hosts hosts) : fabric_(fabric), hosts_(std::move(hosts)) {}

  std::unique_ptr<Work> reduce(const Buffer& buffer, size_t bytes, Number number, Op op) override {
    return all_reduce(buffer, bytes, {number, op, {std::vector<double>(hosts_.count(), 1)}});
  }
  std::unique_ptr<Work> mean(const Buffer& buffer, size_t bytes, const Weights& by_host) override {
    return all_reduce(buffer, bytes, {Number::kFloat16, Op::kSum, by_host});
  }
  std::unique_ptr<Work> reduce_scatter(const Buffer& buffer, const RankBytes& host_bytes,
                                       const ReduceSpec& by_host) override {
    const size_t bytes = start_of(host_bytes, hosts_.count());
    return meet(buffer, bytes - host_bytes[host()], [=](const Buffers& all) {
      const std::vector<std::byte> result = combine(all, bytes, by_host);
      for (const auto& [host, theirs] : all) {
        const size_t start = start_of(host_bytes, host);
        std::memset(theirs.get(), 0xff, bytes);
        std::memcpy(theirs.get() + start, result.data() + start, host_bytes[host]);
      }
    });
  }
  std::unique_ptr<Work> all_gather(const Buffer& buffer, const RankBytes& host_bytes) override {
    return meet(buffer, host_bytes[host()] * (hosts_.count() - 1), [=](const Buffers& all) {
      for (const auto& [owner, source] : all) {
        const size_t start = start_of(host_bytes, owner);
        for (const auto& [host, target] : all) {
          std::memmove(target.get() + start, source.get() + start, host_bytes[owner]);
        }
      }
    });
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

  using Buffers = std::map<int, Buffer>;

  int host() const { return hosts_.host_of(hosts_.rank()); }

  static std::vector<std::byte> combine(const Buffers& all, size_t bytes, const ReduceSpec& spec) {
    std::vector<Term> terms;
    for (const auto& [host, theirs] : all)
      terms.push_back({theirs.get(), spec.weights.factors[host]});
    std::vector<std::byte> result(bytes);
    kernels().combine({spec.number, spec.op, terms.data(), terms.size(), spec.weights.divisor,
                       result.data(), nullptr, bytes});
    return result;
  }

  std::unique_ptr<Work> all_reduce(const Buffer& buffer, size_t bytes, const ReduceSpec& spec) {
    // Over all hosts, this adds up to what a ring sends.
    return meet(buffer, host() == 0 ? 2 * bytes * (hosts_.count() - 1) : 0,
                [=](const Buffers& all) {
                  const std::vector<std::byte> result = combine(all, bytes, spec);
                  for (const auto& [host, theirs] : all)
                    std::memcpy(theirs.get(), result.data(), bytes);
                });
  }

  std::unique_ptr<Work> meet(const Buffer& buffer, size_t sent,
                             const std::function<void(const Buffers&)>& complete) {
    const std::scoped_lock lock(fabric_.mutex);
    fabric_.bytes += sent;
    Fabric::Round& round = fabric_.rounds[{hosts_.local_rank(), issued_++}];
    round.buffers[host()] = buffer;
    if (std::ssize(round.buffers) == hosts_.count()) {
      complete(round.buffers);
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
