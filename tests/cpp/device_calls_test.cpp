// All ranks' calls, run together on CPU tensors.
#include "transport/c10d/device_calls.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <random>

namespace instep {
namespace {

using Kind = DeviceCall::Kind;
using Tensors = std::vector<at::Tensor>;

// What the backend does to one tensor of a call, given each rank's.
void run_collective(const DeviceCall& call, const Tensors& by_rank) {
  const int64_t size = std::ssize(by_rank);
  const at::Tensor all = at::stack(by_rank);
  for (int64_t rank = 0; rank < size; ++rank) {
    const at::Tensor& own = by_rank[rank];
    if (call.kind == Kind::kBroadcast) {
      own.copy_(all[call.root]);
    } else if (call.kind == Kind::kAllGather) {
      own.view({size, -1}).copy_(all.view({size, size, -1}).diagonal().t());
    } else if (call.kind == Kind::kReduceScatter) {
      own.view({size, -1})[rank].copy_(all.sum(0).view({size, -1})[rank]);
    } else if (call.kind == Kind::kAllReduce || rank == call.root) {
      own.copy_(all.sum(0));
    }
  }
}

void run_calls(const std::vector<DeviceCalls>& by_rank, const CallLimits& limits) {
  for (size_t number = 0; number < by_rank[0].size(); ++number) {
    const DeviceCall& first = by_rank[0][number];
    std::vector<Tensors> operands(first.in_place.size() + 1);
    for (const DeviceCalls& calls : by_rank) {
      const DeviceCall& call = calls.at(number);
      ASSERT_EQ(std::pair(call.kind, call.root), std::pair(first.kind, first.root));
      if (call.scale && !call.in_place.empty()) scale_with_aten(call.in_place, *call.scale);
      for (size_t i = 0; i < call.in_place.size(); ++i) {
        operands.at(i).push_back(call.in_place[i].view(call.dtype));
      }
      const at::Tensor buffer =
          operands.back().emplace_back(at::zeros({call.buffer_length}, call.dtype));
      EXPECT_LE(buffer.nbytes(), limits.buffer_bytes);
      pack_with_aten(call.packed, call.scale, buffer);
    }
    for (const Tensors& operand : operands) {
      if (operand[0].numel() > 0) run_collective(first, operand);
    }
    for (size_t rank = 0; rank < by_rank.size(); ++rank) {
      const Pieces& unpacked = by_rank[rank][number].unpacked;
      if (!unpacked.empty()) unpack_with_aten(operands.back()[rank], unpacked);
    }
  }
}

std::vector<ShardRange> even_ranges(int64_t length, int first, int owners) {
  std::vector<ShardRange> ranges;
  for (int i = 0; i < owners; ++i) {
    const int64_t start = length * i / owners;
    ranges.push_back({first + i, start, (length * (i + 1) / owners) - start});
  }
  return ranges;
}

TEST(DeviceCalls, AReduceScatterAndAnAllGatherOfRandomShardsGiveTheSum) {
  constexpr CallLimits kLimits{1024, 256, 2048, 256};
  for (unsigned seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    const int size = 1 + static_cast<int>(random() % 7);
    const bool is_like_nccl = random() % 4 != 0;
    const at::ScalarType own = random() % 3 == 0 ? at::kComplexFloat : at::kFloat;
    const at::ScalarType wire = own == at::kFloat && random() % 3 == 0 ? at::kDouble : own;
    std::vector<Shards> shards(size);
    for (size_t count = 1 + (random() % 12); count > 0; --count) {
      const auto length = static_cast<int64_t>(random() % 150 * (random() % 2 == 0 ? size : 1));
      const int first = random() % 2 == 0 ? 0 : static_cast<int>(random() % size);
      const int owners = random() % 3 == 0 ? 1 : size - first;
      for (int rank = 0; rank < size; ++rank) {
        shards[rank].push_back(
            {{at::arange(length).add(rank).to(own)}, even_ranges(length, first, owners)});
      }
    }
    std::vector<DeviceCalls> scatters;
    std::vector<DeviceCalls> gathers;
    for (int rank = 0; rank < size; ++rank) {
      const CallPlanner planner{kLimits, rank, size, is_like_nccl};
      scatters.push_back(planner.reduce_scatter(shards[rank], 2, wire));
      gathers.push_back(planner.all_gather(shards[rank]));
    }
    run_calls(scatters, kLimits);
    run_calls(gathers, kLimits);
    for (const Shards& theirs : shards) {
      for (const Sharded& sharded : theirs) {
        const at::Tensor sum = at::arange(sharded.tensor.numel()).mul(2).add(size - 1).mul(size);
        ASSERT_TRUE(sharded.tensor.equal(sum.to(own))) << "seed " << seed;
      }
    }
  }
}

TensorRef mebibytes(int64_t count) {
  return {at::empty({count << 18}, at::kMeta)};
}

TEST(DeviceCalls, ALargeBucketIsOneCallAndOneBuffer) {
  TensorRefs refs;
  for (int layer = 0; layer < 20; ++layer)
    refs.insert(refs.end(), {mebibytes(4), mebibytes(1), mebibytes(16)});
  const DeviceCalls calls = CallPlanner{{}, 0, 8, true}.all_reduce(refs, 1, at::kFloat);
  ASSERT_EQ(calls.size(), 1);
  EXPECT_EQ(calls[0].buffer_length, 32 << 18);
  EXPECT_EQ(calls[0].packed.size(), 23);
}

TEST(DeviceCalls, ShardedCallsDoNotGrowWithTheRanks) {
  for (const int size : {2, 7, 64, 1024}) {
    Shards shards{{mebibytes(16), even_ranges(16 << 18, 0, size)}};
    for (int i = 0; i < 8; ++i) shards.emplace_back(mebibytes(1), even_ranges(1 << 18, 0, size));
    shards.push_back(Sharded::owned_by(1, at::empty({100}, at::kMeta)));
    const CallPlanner planner{{}, 0, size, true};
    EXPECT_EQ(planner.reduce_scatter(shards, 1, at::kFloat).size(), 1);
    EXPECT_EQ(planner.all_gather(shards).size(), 1);
  }
}

TEST(DeviceCalls, OneOwnersLargeTensorIsReducedInPlaceAndNotPadded) {
  const Shards shards{Sharded::owned_by(5, mebibytes(100).tensor)};
  const DeviceCalls calls = CallPlanner{{}, 0, 64, true}.reduce_scatter(shards, 1, at::kFloat);
  ASSERT_EQ(calls.size(), 1);
  EXPECT_EQ(std::pair(calls[0].kind, calls[0].root), std::pair(Kind::kReduce, 5));
  EXPECT_EQ(calls[0].buffer_length, 0);
}

}  // namespace
}  // namespace instep
