#include <gtest/gtest.h>

#include <cmath>
#include <ctime>
#include <latch>
#include <random>

#include "ranks.h"
#include "transport/ring_driver.h"

namespace instep {
namespace {

using Floats = std::vector<float>;

constexpr RingShape kTiny{256, 2};  // so that small tests wrap around many times

Span span_of(Floats& values, int64_t tag = 0) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(float), tag};
}

Exchange mean_of(std::vector<Span> spans, std::vector<double> weights) {
  return {.spans = std::move(spans), .shares = Shares::from_weights(std::move(weights))};
}

// Small whole numbers, whose weighted sums are exact.
float value_at(int rank, size_t tensor, size_t index) {
  return static_cast<float>((((rank + 1) * (index + 3)) + (tensor * 7)) % 101);
}

// One random exchange, the same on every rank, and what it must leave behind.
class Trial {
 public:
  Trial(std::mt19937& random, int rank, int size) : tensors_(random() % 6), weights_(size) {
    for (size_t t = 0; t < tensors_.size(); ++t) {
      tensors_[t].resize(random() % 4 == 0 ? 0 : random() % 400);
      for (size_t i = 0; i < tensors_[t].size(); ++i) tensors_[t][i] = value_at(rank, t, i);
    }
    for (double& weight : weights_) weight = static_cast<double>(random() % 3);
    weights_[random() % size] = 2;
    if (random() % 4 == 0) root_ = static_cast<int>(random() % size);
  }

  Exchange exchange() {
    Exchange result = mean_of({}, weights_);
    result.root = root_;
    for (Floats& tensor : tensors_) result.spans.push_back(span_of(tensor));
    return result;
  }

  void check() const {
    for (size_t t = 0; t < tensors_.size(); ++t) {
      for (size_t i = 0; i < tensors_[t].size(); ++i) ASSERT_EQ(tensors_[t][i], expected(t, i));
    }
  }

 private:
  float expected(size_t tensor, size_t index) const {
    if (root_) return value_at(*root_, tensor, index);
    double sum = 0;
    double total = 0;
    for (int rank = 0; rank < std::ssize(weights_); ++rank) {
      sum += weights_[rank] * value_at(rank, tensor, index);
      total += weights_[rank];
    }
    return static_cast<float>(sum) / static_cast<float>(total);
  }

  std::vector<Floats> tensors_;
  std::vector<double> weights_;
  std::optional<int> root_;
};

class OnRanks : public testing::TestWithParam<int> {
 protected:
  // Odd ranks use a worker thread.
  static void run(RingShape shape, const std::function<void(int, RingDriver&, Waiter&)>& body) {
    const int size = GetParam();
    const auto memory = shared_zeros(Ring::bytes_for(size, shape));
    on_ranks(size, [&](int rank) {
      RingDriver driver(Ring(memory, rank, size, shape), rank % 2 == 1);
      Deadline deadline;
      body(rank, driver, deadline);
    });
  }
};

TEST_P(OnRanks, RandomExchangesGiveTheWeightedMeanOrTheRootsValues) {
  run(kTiny, [](int rank, RingDriver& driver, Waiter& waiter) {
    std::mt19937 pace(rank);
    for (unsigned seed = 0; seed < 60; ++seed) {
      std::mt19937 random(seed);
      std::deque<Trial> trials;
      for (size_t n = 1 + (random() % 4); n > 0; --n) {
        driver.start(trials.emplace_back(random, rank, GetParam()).exchange());
        if (pace() % 2 == 0) driver.poll();
        if (pace() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(pace() % 3000));
      }
      EXPECT_EQ(driver.finish(waiter), std::nullopt);
      for (const Trial& trial : trials) trial.check();
    }
  });
}

TEST_P(OnRanks, AllGetTheSameBitsInTheRealShape) {
  std::vector<Floats> data(GetParam(), Floats(400'001));
  run(RingShape::for_ranks(GetParam()), [&](int rank, RingDriver& driver, Waiter& waiter) {
    std::mt19937 random(rank);
    for (float& value : data[rank]) value = std::normal_distribution<float>(5)(random);
    driver.start(mean_of({span_of(data[rank])}, std::vector<double>(GetParam(), 1)));
    driver.poll();
    driver.finish(waiter);
  });
  for (const Floats& theirs : data) EXPECT_TRUE(theirs == data[0]);
  EXPECT_NEAR(data[0].back(), 5, 4);
}

TEST_P(OnRanks, OnlyTheRankThatBroughtANanSuspectsIt) {
  run(kTiny, [](int rank, RingDriver& driver, Waiter& waiter) {
    for (size_t place = 0; place < 200; place += 13) {
      Floats clean(90, 1);
      Floats spoilt(200, 1);
      const bool is_guilty = rank == static_cast<int>(place % GetParam());
      if (is_guilty) spoilt[place] = NAN;
      driver.start(
          mean_of({span_of(clean, 4), span_of(spoilt, 5)}, std::vector<double>(GetParam(), 1)));
      EXPECT_EQ(driver.finish(waiter), is_guilty ? std::optional<int64_t>(5) : std::nullopt);
      EXPECT_TRUE(std::isnan(spoilt[place]));
    }
  });
}

TEST_P(OnRanks, ARankWithNoWeightSpreadsNothing) {
  run(kTiny, [](int rank, RingDriver& driver, Waiter& waiter) {
    Floats values(300, rank == 0 ? 3 : NAN);
    std::vector<double> weights(GetParam(), 0);
    weights[0] = 1;
    driver.start(mean_of({span_of(values)}, weights));
    EXPECT_EQ(driver.finish(waiter), std::nullopt);
    EXPECT_EQ(values, Floats(300, 3));
  });
}

INSTANTIATE_TEST_SUITE_P(Ring, OnRanks, testing::Values(1, 2, 3, 4, 7));

TEST(Ring, AWaitSleepsAndEndsAtItsDeadline) {
  RingDriver driver(Ring(shared_zeros(Ring::bytes_for(2, kTiny)), 0, 2, kTiny), true);
  Floats values(1000);
  driver.start(mean_of({span_of(values)}, {1, 1}));
  driver.poll();
  Deadline deadline(0.5);
  const std::clock_t before = std::clock();
  EXPECT_THROW(driver.finish(deadline), PeerLostError);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
}

TEST(Ring, AbandonedMemoryIsNotTouchedWhenThePeerComesAfterAll) {
  const auto memory = shared_zeros(Ring::bytes_for(2, kTiny));
  std::latch abandoned(1);
  std::latch peer_done(1);
  on_ranks(2, [&](int rank) {
    RingDriver driver(Ring(memory, rank, 2, kTiny), true);
    Floats values(1000, static_cast<float>(rank));
    if (rank == 1) abandoned.wait();
    driver.start(mean_of({span_of(values)}, {1, 1}));
    driver.poll();
    if (rank == 1) {
      Deadline deadline(0.1);
      EXPECT_THROW(driver.finish(deadline), PeerLostError);
      peer_done.count_down();
      return;
    }
    driver.abandon();
    abandoned.count_down();
    peer_done.wait();
    EXPECT_EQ(values, Floats(1000, 0));
  });
}

TEST(Shares, EqualWeightsCannotOverflowAndAnyScaleWorks) {
  const Shares three = Shares::from_weights({1, 1, 1});
  EXPECT_EQ(three.factors, std::vector<double>(3, 0.25));
  EXPECT_EQ(three.divisor, 0.75);
  EXPECT_EQ(Shares::from_weights({1.5e308, 0.5e308}).of(1), 0.25);
  EXPECT_TRUE(Shares::from_weights({0, 0}).nobody_counts());
}

}  // namespace
}  // namespace instep
