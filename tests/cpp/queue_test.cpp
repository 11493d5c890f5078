#include "backend/queue.h"

#include <gtest/gtest.h>

#include <future>
#include <numeric>
#include <random>

#include "base/errors.h"

namespace instep {
namespace {

class QueueTest : public testing::Test {
 protected:
  void TearDown() override { queue->close(); }
  const std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

TEST_F(QueueTest, JobsRunInOrderWhoeverRunsThem) {
  std::vector<int> order;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    const bool in_background = std::minstd_rand(seed + 1)() % 3 != 0 && seed < 2999;
    const auto job = queue->submit([&order, seed] { order.push_back(seed); }, in_background);
    if (!in_background) queue->wait(*job, [] {});
  }
  std::vector<int> expected(3000);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

TEST_F(QueueTest, ACallbackNeedNotWaitForAJobThatItSubmits) {
  std::promise<void> go;
  std::promise<bool> was_done;
  const auto job = queue->submit([&] { go.get_future().wait(); }, true);
  queue->then(*job, [&] { was_done.set_value(queue->submit([] {}, true)->is_done()); });
  go.set_value();
  EXPECT_TRUE(was_done.get_future().get());
}

TEST_F(QueueTest, AnErrorStaysWithItsJob) {
  const auto failing = queue->submit([] { throw Error("no"); }, true);
  const auto next = queue->submit([] {}, false);
  queue->wait(*next, [] {});
  EXPECT_TRUE(failing->error());
  EXPECT_FALSE(next->error());
}

}  // namespace
}  // namespace instep
