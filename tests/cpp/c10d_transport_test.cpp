#include <ATen/ops/full.h>
#include <gtest/gtest.h>

#include <set>

#include "ranks.h"
#include "transport/c10d/transports.h"

namespace instep {
namespace {

// Rank 0 of two, whose peer always brings ones. Nothing completes until it is waited for.
class LateGroup final : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 2; }
  bool is_private() const override { return true; }

  std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op) override {
    issued.push_back(tensor);
    most_in_flight = std::max(most_in_flight, ++in_flight);
    return std::make_unique<Late>([this, tensor](Waiter& waiter) {
      if (is_broken) waiter.failed("connection closed");
      tensor.add_(1);
      --in_flight;
    });
  }
  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int) override {
    return reduce(tensor, {});
  }
  std::unique_ptr<Work> gather(const at::Tensor& all, const at::Tensor&) override {
    return reduce(all, {});
  }

  std::vector<at::Tensor> issued;
  int in_flight = 0;
  int most_in_flight = 0;
  bool is_broken = false;

 private:
  struct Late final : Work {
    explicit Late(std::function<void(Waiter&)> action) : complete(std::move(action)) {}
    bool is_done() override { return false; }
    void wait(Waiter& waiter) override { complete(waiter); }
    void then(std::function<void()>) override {}
    const std::function<void(Waiter&)> complete;
  };
};

class C10dTransport : public testing::Test {
 protected:
  std::vector<TensorRef> start(int count, int64_t length) {
    std::vector<TensorRef> refs(count);
    for (int i = 0; i < count; ++i) refs[i] = {at::full({length}, 2.0 * i, at::kFloat), i};
    handles.push_back(transport->all_reduce(refs, Weights::normalized({1, 1}), at::kFloat));
    transport->poll();
    return refs;
  }

  const std::shared_ptr<LateGroup> group = std::make_shared<LateGroup>();
  const std::unique_ptr<Transport> transport =
      make_c10d_transport(group, {.in_place_bytes = 64, .buffer_bytes = 128, .buffers = 2});
  std::vector<Transport::Handle> handles;
  Deadline deadline;
};

TEST_F(C10dTransport, SmallTensorsShareABoundedPool) {
  const auto refs = start(40, 8);
  EXPECT_FALSE(transport->has_read_all());
  handles.back().wait(deadline);
  for (const auto& [tensor, tag] : refs) {
    EXPECT_TRUE(tensor.equal(at::full({8}, tag + 1, at::kFloat)));
  }
  std::set<const void*> buffers;
  for (const at::Tensor& tensor : group->issued) buffers.insert(tensor.data_ptr());
  EXPECT_EQ(group->issued.size(), 10);
  EXPECT_EQ(group->most_in_flight, 2);
  EXPECT_EQ(buffers.size(), 2);
}

TEST_F(C10dTransport, LargeTensorsTravelWhereTheyLie) {
  const auto refs = start(3, 16);
  ASSERT_EQ(group->issued.size(), 3);
  for (const auto& [tensor, tag] : refs) EXPECT_TRUE(tensor.is_alias_of(group->issued[tag]));
}

TEST_F(C10dTransport, AHandleWaitsForItsOwnCollectiveAlone) {
  const auto first = start(6, 8);
  const auto second = start(6, 8);
  handles[0].wait(deadline);
  EXPECT_TRUE(handles[0].is_done());
  EXPECT_FALSE(handles[1].is_done());
  EXPECT_EQ(first.back().tensor[0].item<float>(), 6);
  EXPECT_EQ(second.back().tensor[0].item<float>(), 10);
}

TEST_F(C10dTransport, AFailureReachesTheWaiterAndLeavesTheTensorsUnsettled) {
  start(1, 16);
  group->is_broken = true;
  EXPECT_THROW(handles.back().wait(deadline), PeerLostError);
  EXPECT_FALSE(transport->abandon());
}

}  // namespace
}  // namespace instep
