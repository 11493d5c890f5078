#include "plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "plan/arrivals.h"

namespace instep {
namespace {

using Members = std::vector<std::vector<size_t>>;
using Limits = std::vector<size_t>;

std::vector<Item> items_of(const std::vector<size_t>& sizes) {
  std::vector<Item> items(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) items[i] = {.index = i, .bytes = sizes[i]};
  return items;
}

Members members_of(const std::vector<Bucket>& buckets) {
  Members members(buckets.size());
  std::ranges::transform(buckets, members.begin(), &Bucket::members);
  return members;
}

TEST(Assign, ABucketClosesAtItsLimitAndTheLastLimitRepeats) {
  EXPECT_EQ(members_of(assign_by_size(items_of({4, 4, 4, 4, 4, 4}), Limits{4, 8})),
            (Members{{0}, {1, 2}, {3, 4}, {5}}));
}

TEST(Plan, FollowsTheTurnsAndKeepsLateParametersApart) {
  const Plan plan =
      make_plan(items_of({4, 4, 4, 4}), std::vector<ReadyOrder>{2, kLate, 0, 1}, Limits{8});
  EXPECT_EQ(plan.early_buckets, plan.buckets.size() - 1);
  EXPECT_EQ(members_of(plan.buckets), (Members{{2, 3}, {0}, {1}}));
  EXPECT_EQ(plan.bucket_of, (std::vector<size_t>{1, 2, 0, 0}));
}

TEST(Plan, AFrozenParameterHasNoBucket) {
  std::vector<Item> items = items_of({4, 4});
  items.erase(items.begin());
  EXPECT_EQ(make_plan(items, std::vector<ReadyOrder>(2), Limits{8}).bucket_of[0], Plan::kNoBucket);
}

TEST(Plan, HoldsEachItemOnceWhateverTheKindsAreCalled) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<Item> items(random() % 40);
    std::vector<ReadyOrder> ready_orders(items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      const auto key = static_cast<uint32_t>(random() % 3);
      items[i] = {i, random() % 100, {key, key}, random() % 10 == 0};
      ready_orders[i] = random() % 5 == 0 ? kLate : static_cast<ReadyOrder>(random() % 20);
    }
    const Limits limits{random() % 200, random() % 400};
    const Plan plan = make_plan(items, ready_orders, limits);
    size_t placed = 0;
    for (size_t b = 0; b < plan.buckets.size(); ++b) {
      const std::vector<size_t>& members = plan.buckets[b].members;
      placed += members.size();
      for (const size_t index : members) {
        ASSERT_EQ(plan.bucket_of[index], b);
        ASSERT_EQ(items[index].key, items[members[0]].key);
        ASSERT_TRUE(!items[index].alone || members.size() == 1);
      }
    }
    ASSERT_EQ(placed, items.size());
    for (Item& item : items) item.key = {7 - item.key.id, 1000 - (item.key.hash * 37)};
    ASSERT_EQ(make_plan(items, ready_orders, limits), plan) << "seed " << seed;
  }
}

TEST(Arrivals, ABucketWaitsForAsManyGradientsAsTheLastStepBrought) {
  const Plan plan = make_plan(items_of({4}), std::vector<ReadyOrder>(1), Limits{8});
  Arrivals arrivals;
  arrivals.begin_step(plan);
  arrivals.arrived(plan, 0);
  EXPECT_TRUE(arrivals.is_full(0));
  arrivals.arrived(plan, 0);
  arrivals.end_step();

  arrivals.begin_step(plan);
  arrivals.arrived(plan, 0);
  EXPECT_FALSE(arrivals.is_full(0));
  arrivals.arrived(plan, 0);
  EXPECT_TRUE(arrivals.is_full(0));
}

TEST(Arrivals, AParameterThatIsOftenUnusedIsLate) {
  const Plan plan = make_plan(items_of({4, 4}), std::vector<ReadyOrder>(2), Limits{8});
  Arrivals arrivals;
  for (int step = 0; step < 4; ++step) {
    arrivals.begin_step(plan);
    arrivals.arrived(plan, 1);
    if (step % 2 == 1) arrivals.arrived(plan, 0);
    arrivals.end_step();
  }
  EXPECT_EQ(arrivals.take_ready_orders(), (std::vector<ReadyOrder>{kLate, 0}));
}

}  // namespace
}  // namespace instep
