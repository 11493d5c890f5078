#include <gtest/gtest.h>

#include <cmath>
#include <ctime>
#include <latch>
#include <random>

#include "local_network.h"
#include "ranks.h"
#include "transport/shm/executor.h"

namespace instep {
namespace {

using Floats = std::vector<float>;
using HostOf = std::vector<int>;

// So that small tests wrap around many times.
constexpr HierarchicalShape kTiny{{256, 2}, 512, 2};
constexpr HierarchicalShape kTinyForThreeThreads{{256, 6}, 512, 2};

void on_new_threads(size_t count, const std::function<void(size_t)>& body) {
  std::vector<std::jthread> threads;
  for (size_t index = 1; index < count; ++index) threads.emplace_back(body, index);
  body(0);
}

IoVec iovec_of(Floats& values, int64_t tag = 0) {
  return IoVec::around({reinterpret_cast<std::byte*>(values.data()), 4 * values.size(), tag}, 0,
                       4 * values.size());
}

CollectiveOp mean_of(IoVec iovec, std::vector<double> weights) {
  return CollectiveOp::all_reduce(
      std::move(iovec),
      {.weights = Weights::normalized(std::move(weights)), .checks_finite = true});
}

// One random exchange, the same on every rank, and what it must leave behind.
class Trial {
 public:
  Trial(std::mt19937& random, int rank, int size)
      : rank_(rank), weights_(size), reduces_(random() % 3 != 0), in_place_(random() % 2 == 0) {
    for (int owner = 0; owner < size; ++owner) {
      lanes_.push_back(random() % 3 == 0 ? 0 : 4 * (random() % 300));
      owners_.insert(owners_.end(), lanes_.back() / 4, owner);
      weights_[owner] = static_cast<double>(random() % 2);
    }
    weights_[random() % size] = 2;
    for (size_t i = 0; i < owners_.size(); ++i) source_.push_back(value_at(rank, i));
    target_ = source_;
    is_for_owners_only_ = random() % 4 == 0;
  }

  // Each rank cuts its runs into spans in its own way.
  CollectiveOp collective(std::mt19937& mine) {
    CollectiveOp result{.rank_bytes = lanes_, .is_reduce_scatter = is_for_owners_only_};
    if (reduces_) result.reduction = {.weights = {weights_, 4}};
    for (size_t i = 0; i < owners_.size();) {
      const size_t lane_end = std::ranges::upper_bound(owners_, owners_[i]) - owners_.begin();
      const size_t count = std::min<size_t>(1 + (mine() % 90), lane_end - i);
      const bool is_own = owners_[i] == rank_;
      const auto span = [&](Floats& values, bool is_there) {
        return Span{is_there ? reinterpret_cast<std::byte*>(&values[i]) : nullptr, 4 * count};
      };
      wanted_.insert(wanted_.end(), count, (is_own || !is_for_owners_only_) && mine() % 5 != 0);
      result.source.append(span(in_place_ ? target_ : source_, reduces_ || is_own));
      result.target.append(span(target_, wanted_.back()));
      i += count;
    }
    return result;
  }

  void check() const {
    for (size_t i = 0; i < target_.size(); ++i) {
      ASSERT_EQ(target_[i], wanted_[i] ? expected(i) : value_at(rank_, i));
    }
  }

 private:
  // Small whole numbers, whose weighted sums are exact.
  static float value_at(int rank, size_t i) {
    return static_cast<float>((rank + 1) * (i + 3) % 101);
  }

  float expected(size_t i) const {
    if (!reduces_) return value_at(owners_[i], i);
    double sum = 0;
    for (int rank = 0; rank < std::ssize(weights_); ++rank)
      sum += weights_[rank] * value_at(rank, i);
    return static_cast<float>(sum / 4);
  }

  const int rank_;
  std::vector<double> weights_;
  const bool reduces_;
  const bool in_place_;
  bool is_for_owners_only_ = false;
  std::vector<size_t> lanes_;
  std::vector<int> owners_;  // by element, like the next three
  std::vector<bool> wanted_;
  Floats source_;
  Floats target_;
};

std::optional<int64_t> finish(Executor& executor, Waiter& waiter) {
  executor.wait(executor.started(), waiter);
  return executor.take_non_finite();
}

class OnHosts : public testing::TestWithParam<HostOf> {
 protected:
  static int size() { return static_cast<int>(GetParam().size()); }
  static std::vector<double> equal_weights() { return std::vector<double>(size(), 1); }

  // Odd ranks use a worker thread.
  void run(HierarchicalShape shape, const std::function<void(int, Executor&, Waiter&)>& body) {
    std::map<int, std::shared_ptr<std::byte>> memories;
    for (int rank = 0; rank < size(); ++rank) {
      memories[GetParam()[rank]] =
          shared_zeros(HierarchicalAlgorithm::bytes_for({rank, GetParam()}, shape));
    }
    on_ranks(size(), [&](int rank) {
      const Hosts hosts(rank, GetParam());
      const auto& memory = memories.at(hosts.host_of(rank));
      auto on_one_host = std::make_unique<ShmAlgorithm>(memory, rank, size(), shape.shm);
      if (rank != 1) on_one_host->use_threads(on_new_threads);
      std::unique_ptr<Algorithm> algorithm = std::move(on_one_host);
      if (hosts.count() > 1) {
        algorithm = std::make_unique<HierarchicalAlgorithm>(
            memory, hosts, shape, std::make_unique<LocalNetwork>(fabric, hosts));
      }
      Executor executor(std::move(algorithm), rank % 2 == 1);
      Deadline deadline;
      body(rank, executor, deadline);
    });
  }

  Fabric fabric;
};

TEST_P(OnHosts, RandomCollectivesLeaveWhatTheirDescriptionsSay) {
  const auto body = [](int rank, Executor& executor, Waiter& waiter) {
    std::mt19937 mine(rank);
    for (unsigned seed = 0; seed < 40; ++seed) {
      std::mt19937 random(seed);
      std::deque<Trial> trials;
      for (size_t n = 1 + (random() % 4); n > 0; --n) {
        executor.start(trials.emplace_back(random, rank, size()).collective(mine));
        if (mine() % 2 == 0) executor.poll();
        if (mine() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(mine() % 3000));
      }
      EXPECT_EQ(finish(executor, waiter), std::nullopt);
      for (const Trial& trial : trials) trial.check();
    }
  };
  run(kTiny, body);
  if (Hosts(0, GetParam()).count() == 1) run(kTinyForThreeThreads, body);
}

TEST_P(OnHosts, ACollectiveCompletesThoughNoPeerHasStartedTheNext) {
  std::latch first_is_done(size());
  run(kTiny, [&](int rank, Executor& executor, Waiter& waiter) {
    Floats first(300, 1);
    Floats second(300, 2);
    const uint64_t number = executor.start(mean_of(iovec_of(first), equal_weights()));
    if (rank == 0) executor.start(mean_of(iovec_of(second), equal_weights()));
    executor.poll();
    executor.wait(number, waiter);
    EXPECT_EQ(first, Floats(300, 1));
    if (size() > 1) {
      EXPECT_EQ(executor.completed(), number);
    }
    first_is_done.arrive_and_wait();
    if (rank != 0) executor.start(mean_of(iovec_of(second), equal_weights()));
    finish(executor, waiter);
    EXPECT_EQ(second, Floats(300, 2));
  });
}

TEST_P(OnHosts, AllGetTheSameBitsAndEachHostSendsTheDataOnce) {
  std::vector<Floats> data(size(), Floats(400'001));
  run({ShmShape::for_ranks(size()), 1 << 19, 4}, [&](int rank, Executor& executor, Waiter& waiter) {
    std::mt19937 random(rank);
    for (float& value : data[rank]) value = std::uniform_real_distribution<float>(4, 6)(random);
    executor.start(mean_of(iovec_of(data[rank]), equal_weights()));
    executor.poll();
    finish(executor, waiter);
  });
  for (const Floats& theirs : data) EXPECT_TRUE(theirs == data[0]);
  EXPECT_NEAR(data[0].back(), 5, 1);
  const size_t hosts = Hosts(0, GetParam()).count();
  EXPECT_EQ(fabric.bytes, 2 * (hosts - 1) * 4 * data[0].size());
}

TEST_P(OnHosts, AReduceScatterAndAnAllGatherSendWhatOneAllReduceDoes) {
  constexpr size_t kLength = 2'000;
  const RankBytes parts = split_evenly(4 * kLength, size(), size());
  run(kTiny, [&](int rank, Executor& executor, Waiter& waiter) {
    Floats values(kLength, 3);
    const IoVec own = only_part_of(iovec_of(values), parts, rank);
    executor.start({iovec_of(values), own, parts, ReduceSpec{.weights = {equal_weights()}}, true});
    finish(executor, waiter);
    executor.start({own, iovec_of(values), parts});
    finish(executor, waiter);
    EXPECT_EQ(values, Floats(kLength, 3.0F * static_cast<float>(size())));
  });
  EXPECT_EQ(fabric.bytes, 4 * kLength * 2 * (Hosts(0, GetParam()).count() - 1));
}

TEST_P(OnHosts, AReduceSendsHalfOfWhatAnAllReduceDoes) {
  constexpr size_t kLength = 2'000;
  run(kTiny, [&](int rank, Executor& executor, Waiter& waiter) {
    Floats values(kLength, static_cast<float>(rank));
    CollectiveOp reduce =
        CollectiveOp::all_reduce(iovec_of(values), {.weights = {equal_weights()}});
    reduce.root = size() - 1;
    if (rank != reduce.root) reduce.target = IoVec::around({}, 0, 4 * kLength);
    executor.start(std::move(reduce));
    finish(executor, waiter);
    const int expected = rank == size() - 1 ? size() * rank / 2 : rank;
    EXPECT_EQ(values, Floats(kLength, static_cast<float>(expected)));
  });
  EXPECT_EQ(fabric.bytes, 4 * kLength * (Hosts(0, GetParam()).count() - 1));
}

TEST_P(OnHosts, OnlyTheRankThatBroughtANanReportsIt) {
  run(kTiny, [](int rank, Executor& executor, Waiter& waiter) {
    for (int place = 0; place < 200; place += 13) {
      Floats clean(90, 1);
      Floats spoilt(200, 1);
      const bool is_guilty = rank == place % size();
      if (is_guilty) spoilt[place] = NAN;
      executor.start(mean_of(iovec_of(clean, 4), equal_weights()));
      executor.start(mean_of(iovec_of(spoilt, 5), equal_weights()));
      EXPECT_EQ(finish(executor, waiter), is_guilty ? std::optional<int64_t>(5) : std::nullopt);
      EXPECT_TRUE(std::isnan(spoilt[place]));
    }
  });
}

TEST_P(OnHosts, ARankWithNoWeightSpreadsNothing) {
  run(kTiny, [](int rank, Executor& executor, Waiter& waiter) {
    Floats values(300, rank == 0 ? 3 : NAN);
    std::vector<double> weights(size(), 0);
    weights[0] = 1;
    executor.start(mean_of(iovec_of(values), weights));
    EXPECT_EQ(finish(executor, waiter), std::nullopt);
    EXPECT_EQ(values, Floats(300, 3));
  });
}

INSTANTIATE_TEST_SUITE_P(Algorithm, OnHosts,
                         testing::Values(HostOf(1), HostOf(2), HostOf(3), HostOf(4), HostOf(7),
                                         HostOf{0, 1}, HostOf{0, 1, 1},
                                         HostOf{0, 1, 2, 1, 0, 2, 0}));

Executor one_of_two(const std::shared_ptr<std::byte>& memory, int rank) {
  return {std::make_unique<ShmAlgorithm>(memory, rank, 2, kTiny.shm), true};
}

TEST(Algorithm, AWaitSleepsAndEndsAtItsDeadline) {
  Floats values(1000);
  Executor executor = one_of_two(shared_zeros(ShmAlgorithm::bytes_for(2, kTiny.shm)), 0);
  executor.start(mean_of(iovec_of(values), {1, 1}));
  executor.poll();
  Deadline deadline(0.5);
  const std::clock_t before = std::clock();
  EXPECT_THROW(finish(executor, deadline), PeerLostError);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
}

TEST(Algorithm, AbandonedMemoryIsNotTouchedWhenThePeerComesAfterAll) {
  const auto memory = shared_zeros(ShmAlgorithm::bytes_for(2, kTiny.shm));
  Floats early(1000, 0);
  Floats late(1000, 1);
  Executor first = one_of_two(memory, 0);
  first.start(mean_of(iovec_of(early), {1, 1}));
  first.poll();
  first.abandon();
  Executor second = one_of_two(memory, 1);
  second.start(mean_of(iovec_of(late), {1, 1}));
  Deadline deadline(0.1);
  EXPECT_THROW(finish(second, deadline), PeerLostError);
  EXPECT_EQ(early, Floats(1000, 0));
}

struct ThrowingNetwork final : Network {
  std::unique_ptr<Work> mean(const Buffer&, size_t, const Weights&) override { return nullptr; }
  std::unique_ptr<Work> reduce(const Buffer&, size_t, Number, Op) override {
    was_called.count_down();
    throw Error("no route");
  }
  std::unique_ptr<Work> reduce_scatter(const Buffer&, const RankBytes&,
                                       const ReduceSpec&) override {
    return nullptr;
  }
  std::unique_ptr<Work> all_gather(const Buffer&, const RankBytes&) override { return nullptr; }

  std::latch was_called{1};
};

TEST(Executor, AnExceptionOnItsWorkerIsThrownByWait) {
  const Hosts hosts(0, {0, 1});
  auto network = std::make_unique<ThrowingNetwork>();
  const std::latch& was_called = network->was_called;
  Executor executor(std::make_unique<HierarchicalAlgorithm>(
                        shared_zeros(HierarchicalAlgorithm::bytes_for(hosts, kTiny)), hosts, kTiny,
                        std::move(network)),
                    /*use_worker=*/true);
  Floats values(10);
  executor.start(mean_of(iovec_of(values), {1, 1}));
  executor.poll();
  was_called.wait();
  Deadline deadline;
  EXPECT_THROW(finish(executor, deadline), Error);
}

TEST(Weights, EqualWeightsCannotOverflowAndAnyScaleWorks) {
  const Weights three = Weights::normalized({1, 1, 1});
  EXPECT_EQ(three.factors, std::vector<double>(3, 0.25));
  EXPECT_EQ(three.divisor, 0.75);
  EXPECT_EQ(Weights::normalized({1.5e308, 0.5e308}).of(1), 0.25);
  EXPECT_TRUE(Weights::normalized({0, 0}).nobody_counts());
}

}  // namespace
}  // namespace instep
