// The device transport on a pretended device, whose streams run only when the test lets them.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <deque>

#include "observers/device_checksum.h"
#include "ranks.h"
#include "transport/c10d/transports.h"

namespace instep {
namespace {

// Runs each piece of work as late as the order between streams allows.
class Stream {
 public:
  void queue(std::function<void()> work) { work_.push_back(std::move(work)); }
  void order_after(Stream& ahead) { order_after(ahead, ahead.queued()); }
  void order_after(Stream& ahead, size_t count) {
    queue([&ahead, count] { ahead.run(count); });
  }
  size_t queued() const { return work_.size(); }
  void synchronize() { run(work_.size()); }
  size_t done() const { return done_; }

 private:
  void run(size_t count) {
    while (done_ < count) work_[done_++]();
  }

  std::deque<std::function<void()>> work_;
  size_t done_ = 0;
};

struct Gpu {
  Stream main;
  Stream side;
  Stream nccl;
  Stream* current = &main;
  std::string history;
};

class PretendedAccelerator final : public DeviceOps {
 public:
  explicit PretendedAccelerator(Gpu& gpu) : gpu_(gpu) {}

  void wait_for_inputs(c10::Device) override { gpu_.side.order_after(*gpu_.current); }
  void on_comm_stream(c10::Device, const std::function<void()>& queue_work) override {
    Stream* before = std::exchange(gpu_.current, &gpu_.side);
    queue_work();
    gpu_.current = before;
  }
  void wait_comm_stream() override { gpu_.current->order_after(gpu_.side); }
  void drain(Waiter&) override { gpu_.side.synchronize(); }
  bool becomes_idle(Seconds) const override {
    gpu_.side.synchronize();
    return true;
  }
  void pack(const Pieces& pieces, std::optional<double> scale, const at::Tensor& flat) override {
    gpu_.current->queue([=, this] {
      gpu_.history += "pack ";
      pack_with_aten(pieces, scale, flat);
    });
  }
  void unpack(const at::Tensor& flat, const Pieces& pieces) override {
    gpu_.current->queue([=, this] {
      gpu_.history += "unpack ";
      unpack_with_aten(flat, pieces);
    });
  }
  void scale(const Pieces& pieces, double scale) override {
    gpu_.current->queue([=] { scale_with_aten(pieces, scale); });
  }
  std::optional<int64_t> take_non_finite() override { return std::nullopt; }

 private:
  Gpu& gpu_;
};

// Rank 0 of two, whose peer always brings ones.
class PretendedNccl final : public Group {
 public:
  explicit PretendedNccl(Gpu& gpu) : gpu_(gpu) {}

  int rank() const override { return 0; }
  int size() const override { return 2; }
  bool is_private() const override { return false; }
  std::string backend_name(c10::Device) const override { return blocks ? "gloo" : "nccl"; }

  std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op) override { return sum({tensor}); }
  std::unique_ptr<Work> sum(const Tensors& tensors) override {
    return issue(tensors, [](const at::Tensor& tensor) { tensor.add_(1); });
  }
  std::unique_ptr<Work> sum_at(const at::Tensor& tensor, int root) override {
    return issue({tensor}, [root](const at::Tensor& t) { root == 0 ? t.add_(1) : t.fill_(-1); });
  }
  std::unique_ptr<Work> sum_rows(const Tensors& tensors) override {
    return issue(tensors, [](const at::Tensor& tensor) { tensor.view({2, -1})[0].add_(1); });
  }
  std::unique_ptr<Work> gather_rows(const Tensors& tensors) override {
    return issue(tensors, [](const at::Tensor& tensor) { tensor.view({2, -1})[1].fill_(1); });
  }
  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int root) override {
    return issue({tensor}, [root](const at::Tensor& t) { root == 0 ? t : t.fill_(1); });
  }
  std::unique_ptr<Work> gather(const at::Tensor&, const at::Tensor&) override {
    throw Error("headers must travel on the host");
  }

  std::vector<Tensors> calls;
  bool blocks = false;

 private:
  struct NcclWork final : Work {
    explicit NcclWork(Gpu& on) : gpu(on), end(on.nccl.queued()) {}
    bool is_done() override { return true; }
    void wait(Waiter&) override { gpu.current->order_after(gpu.nccl, end); }
    void then(std::function<void()> callback) override { callback(); }
    Gpu& gpu;
    const size_t end;
  };

  std::unique_ptr<Work> issue(const Tensors& tensors,
                              const std::function<void(const at::Tensor&)>& work) {
    calls.push_back(tensors);
    gpu_.nccl.order_after(*gpu_.current);
    gpu_.nccl.queue([=, this] {
      gpu_.history += "call ";
      std::ranges::for_each(tensors, work);
    });
    return std::make_unique<NcclWork>(gpu_);
  }

  Gpu& gpu_;
};

class DeviceTransport : public testing::Test {
 protected:
  // Backward has queued, but not yet run, the work that gives the gradients their values.
  std::vector<TensorRef> gradients(const std::vector<int64_t>& lengths,
                                   at::ScalarType dtype = at::kFloat) {
    std::vector<TensorRef> refs;
    for (const int64_t length : lengths) {
      const at::Tensor tensor = at::full({length}, 99, dtype);
      gpu.main.queue([tensor] { tensor.fill_(8); });
      refs.push_back({tensor});
    }
    return refs;
  }

  std::vector<TensorRef> start_mean(const std::vector<int64_t>& lengths, at::ScalarType wire) {
    std::vector<TensorRef> refs = gradients(lengths);
    handles.push_back(transport->all_reduce(refs, Weights::normalized({1, 1}), wire));
    transport->poll();
    return refs;
  }

  void expect_after_finishing(const std::vector<TensorRef>& refs, double value) {
    handles.back().wait(deadline);
    EXPECT_EQ(gpu.main.done() + gpu.side.done() + gpu.nccl.done(), 0) << "the host waited";
    gpu.main.synchronize();
    for (const TensorRef& ref : refs) EXPECT_TRUE(ref.tensor.eq(value).all().item<bool>());
  }

  Gpu gpu;
  const std::shared_ptr<PretendedNccl> group = std::make_shared<PretendedNccl>(gpu);
  const std::unique_ptr<Transport> transport = make_device_transport(
      group, std::make_unique<PretendedAccelerator>(gpu), {128, 128, 256, 64});
  std::vector<Transport::Handle> handles;
  Deadline deadline;
};

TEST_F(DeviceTransport, ABucketIsOneCallWithLargeGradientsInPlaceAndSmallOnesTogether) {
  const auto refs = start_mean({3, 100, 0, 5, 15, 15}, at::kFloat);
  ASSERT_EQ(group->calls.size(), 1) << "before backward ends";
  ASSERT_EQ(group->calls[0].size(), 2);
  EXPECT_TRUE(group->calls[0][0].is_alias_of(refs[1].tensor));
  expect_after_finishing(refs, 5);
}

TEST_F(DeviceTransport, ACallWaitsForNoUnpackingOfTheOneBefore) {
  start_mean({3, 5}, at::kFloat);
  const auto refs = start_mean({3, 5}, at::kFloat);
  gpu.nccl.synchronize();
  EXPECT_EQ(gpu.history, "pack call pack call ");
  handles.back().wait(deadline);
  gpu.main.synchronize();
  EXPECT_EQ(gpu.history, "pack call pack call unpack unpack ");
}

TEST_F(DeviceTransport, ACastGoesThroughBoundedBuffers) {
  const auto refs = start_mean({3, 200, 5}, at::kBFloat16);
  for (const Group::Tensors& call : group->calls) {
    ASSERT_EQ(call.size(), 1);
    EXPECT_EQ(call[0].scalar_type(), at::kBFloat16);
    EXPECT_LE(call[0].nbytes(), 256);
  }
  expect_after_finishing(refs, 5);
}

TEST_F(DeviceTransport, AReduceScatterIsOneCallThatGivesEachOwnerItsShards) {
  const auto refs = gradients({100, 7, 5});
  const Shards shards{{refs[0], {{0, 0, 50}, {1, 50, 50}}},
                      {refs[1], {{0, 0, 3}, {1, 3, 4}}},
                      {refs[2], {{1, 0, 5}}}};
  handles.push_back(transport->reduce_scatter(shards, Weights::normalized({1, 1}), at::kFloat));
  expect_after_finishing({{refs[0].tensor.narrow(0, 0, 50)}, {refs[1].tensor.narrow(0, 0, 3)}}, 5);
  ASSERT_EQ(group->calls.size(), 1);
  EXPECT_TRUE(group->calls[0][0].is_alias_of(refs[0].tensor));
  EXPECT_TRUE(refs[2].tensor.eq(8).all().item<bool>()) << "nothing was unpacked";
}

TEST_F(DeviceTransport, AnAllGatherMixesDtypesAndLeavesTheOwnersShardAlone) {
  std::vector<TensorRef> sent = gradients({3, 40}, at::kComplexFloat);
  sent.push_back(gradients({5}, at::kLong)[0]);
  const std::vector<TensorRef> received = gradients({3, 70, 2}, at::kByte);
  Shards shards;
  for (const TensorRef& ref : sent) shards.push_back(Sharded::owned_by(0, ref.tensor));
  for (const TensorRef& ref : received) shards.push_back(Sharded::owned_by(1, ref.tensor));
  handles.push_back(transport->all_gather(shards));
  expect_after_finishing(sent, 8);
  for (const TensorRef& ref : received) EXPECT_TRUE(ref.tensor.eq(1).all().item<bool>());
}

TEST_F(DeviceTransport, ItIsIdleOnlyOnceTheLastCallHasEnded) {
  start_mean({100}, at::kFloat);
  transport->becomes_idle(0);
  EXPECT_EQ(gpu.history, "call ");
}

TEST_F(DeviceTransport, ABackendThatBlocksIsNotCalledDuringBackward) {
  group->blocks = true;
  const auto refs = start_mean({100}, at::kFloat);
  EXPECT_TRUE(group->calls.empty());
  expect_after_finishing(refs, 5);
}

TEST_F(DeviceTransport, PaddingIsSummedAsZeros) {
  const auto refs = start_mean({3, 5}, at::kFloat);
  expect_after_finishing(refs, 5);
  EXPECT_EQ(group->calls[0][0].eq(1).sum().item<int64_t>(), group->calls[0][0].numel() - 8);
}

TEST_F(DeviceTransport, AfterALossTheUsersStreamDoesNotWaitForTheCollective) {
  start_mean({100}, at::kFloat);
  EXPECT_FALSE(transport->abandon());
  gpu.main.synchronize();
  EXPECT_EQ(gpu.nccl.done(), 0);
}

TEST(DeviceChecksum, NoticesAChangeToAnyNumberWithinOneRound) {
  const auto checksums = [](int64_t changed) {
    const std::vector<at::Tensor> tensors{at::arange(7, at::kDouble), at::ones({0}),
                                          at::arange(12, at::kBFloat16), at::arange(9, at::kFloat)};
    for (const at::Tensor& tensor : tensors) {
      if (0 <= changed && changed < tensor.numel()) tensor[changed].add_(0.5);
      changed -= tensor.numel();
    }
    DeviceChecksum checksum;
    std::vector<std::optional<uint64_t>> all;
    for (uint64_t window = 0; window <= DeviceChecksum::kWindows; ++window) {
      all.push_back(checksum.advance(tensors, window * DeviceChecksum::kPeriod));
    }
    return all;
  };
  EXPECT_EQ(checksums(-1), checksums(-1));
  EXPECT_EQ(checksums(-1).front(), std::nullopt);
  for (int64_t changed = 0; changed < 28; ++changed) EXPECT_NE(checksums(changed), checksums(-1));
}

}  // namespace
}  // namespace instep
