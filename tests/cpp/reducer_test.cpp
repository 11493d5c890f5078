// The Reducer and its Step on real autograd graphs, between ranks that are threads.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include <random>

#include "comm/topology.h"
#include "local_monitor.h"
#include "observers/observers.h"
#include "ranks.h"
#include "reductions/reductions.h"

namespace instep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kParams = 6;

struct NoWrapper final : Wrapper {
  void on_accelerator() override {}
  bool is_syncing() override { return true; }
  void before_step() override {}
  void after_step() override {}
};

// What the members of one communicator share. Odd ranks move their data on a worker thread.
class Members {
 public:
  explicit Members(int size)
      : host_of_(size),
        segment_(Segment::create(segment_bytes({0, host_of_}))),
        queues_(std::make_shared<Queues>(size)) {}

  std::shared_ptr<Communicator> communicator(int rank) const {
    return std::make_shared<Communicator>(Holder::kWrapper, Log(), [*this, rank] {
      const Topology topology{{rank, host_of_}, segment_, {}, {}, rank % 2 == 1};
      auto watchdog =
          std::make_shared<Watchdog>(local_monitor(queues_, rank), Deadlines{30, 60}, Log());
      return connect(topology, Holder::kWrapper, std::move(watchdog), nullptr, nullptr);
    });
  }

 private:
  std::vector<int> host_of_;
  std::shared_ptr<Segment> segment_;
  std::shared_ptr<Queues> queues_;
};

// By parameter, each element's gradient, or 0 if the rank leaves the parameter out.
using Slopes = std::vector<double>;

struct Model {
  explicit Model(std::shared_ptr<Communicator> comm, bool as_views = false, int64_t width = 40) {
    reducer->set_options({.bucket_limits = {300}});
    reducer->set_communicator(std::move(comm));
    reducer->set_reduction(make_all_reduce(as_views));
    reducer->with_context([&](StepContext& context) {
      context.observers = {make_drift_check(), make_non_finite_check(), make_second_order(reducer)};
    });
    std::vector<ParamSpec> specs;
    for (int i = 0; i < kParams; ++i) {
      params.push_back(at::ones({width + i}).requires_grad_());
      specs.push_back({{cat("p", i), std::make_shared<at::Tensor>(params.back())}});
    }
    reducer->set_params(specs);
  }

  // Backward reaches the first parameter first, against the first plan's guess. With `fails_at`, it
  // raises when it comes to that one.
  void step(const Slopes& slopes, int fails_at = -1) const {
    clear();
    const NodeRange started = reducer->begin_call(/*syncs=*/true);
    at::Tensor loss = at::ones({}).requires_grad_().mul(1);
    for (int i = kParams - 1; i >= 0; --i) {
      if (slopes[i] == 0) continue;
      const at::Tensor term = params[i].mul(slopes[i]);
      if (i == fails_at)
        term.register_hook([](const at::Tensor&) { throw std::logic_error("bad batch"); });
      loss = loss.add(term.sum());
    }
    reducer->end_call(started, {loss}, /*syncs=*/true, /*is_forward=*/true);
    loss.backward();
  }

  void clear() const {
    for (const at::Tensor& param : params) param.mutable_grad().reset();
  }

  void expect_gradients(const Slopes& means) const {
    for (int i = 0; i < kParams; ++i) {
      const at::Tensor& gradient = params[i].grad();
      ASSERT_EQ(gradient.defined(), means[i] != 0) << "parameter " << i;
      if (means[i] == 0) continue;
      EXPECT_TRUE(gradient.allclose(at::full(gradient.sizes(), means[i]))) << "parameter " << i;
    }
  }

  SharedState state() const {
    return reducer->with_context([](const StepContext& context) { return context.shared; });
  }

  const std::shared_ptr<Reducer> reducer = std::make_shared<Reducer>(
      std::make_shared<NoWrapper>(), std::make_shared<GradientStore>(), Log());
  Tensors params;
};

Slopes all(double slope) {
  return Slopes(kParams, slope);  // NOLINT(modernize-return-braced-init-list)
}

// The ranks' slopes in one step, which leave a third of the parameters out, and their means.
std::pair<std::vector<Slopes>, Slopes> random_slopes(int size, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Slopes> by_rank(size, all(0));
  Slopes means = all(0);
  for (Slopes& slopes : by_rank) {
    for (int i = 0; i < kParams; ++i) {
      slopes[i] = seed > 8 && random() % 3 == 0 ? 0 : static_cast<double>(1 + (random() % 9));
      means[i] += slopes[i] / size;
    }
  }
  return {by_rank, means};
}

TEST(Reducer, AveragesWhateverEachRankUsed) {
  for (const bool as_views : {false, true}) {
    const Members members(3);
    on_ranks(3, [&](int rank) {
      const Model model(members.communicator(rank), as_views);
      for (unsigned seed = 0; seed < 40; ++seed) {
        const auto [by_rank, means] = random_slopes(3, seed);
        model.step(by_rank[rank]);
        model.expect_gradients(means);
      }
    });
  }
}

TEST(Reducer, AReduceScatterLeavesEachRankItsShardOfTheMean) {
  const Members members(2);
  on_ranks(2, [&](int rank) {
    const Model model(members.communicator(rank));
    std::vector<Sharding> shardings;
    for (const at::Tensor& param : model.params) {
      const std::vector<ShardRange> ranges{{0, 0, 16}, {1, 16, param.numel() - 16}};
      shardings.push_back({std::make_shared<GradShard>(ranges, ranges[rank].start,
                                                       at::empty({ranges[rank].length})),
                           at::empty(param.sizes())});
    }
    model.reducer->set_reduction(make_reduce_scatter(shardings, /*backpressure_bytes=*/1));
    for (unsigned seed = 0; seed < 30; ++seed) {
      const auto [by_rank, means] = random_slopes(2, seed);
      model.step(by_rank[rank]);
      for (int i = 0; i < kParams; ++i) {
        const auto& [shard, placeholder] = shardings[i];
        ASSERT_EQ(model.params[i].grad().is_same(placeholder), means[i] != 0);
        EXPECT_TRUE(means[i] == 0 || shard->local_shard().eq(means[i]).all().item<bool>());
      }
    }
  });
}

TEST(Reducer, AShadowingRankGetsTheWeightedMeanOfTheOthers) {
  const Members members(3);
  on_ranks(3, [&](int rank) {
    const Model model(members.communicator(rank));
    if (rank == 0) {
      model.reducer->shadow(0, 0, false);
    } else {
      model.reducer->set_weight(rank == 1 ? 1 : 3);
      model.step(all(4 * rank));
    }
    model.expect_gradients(all(7));
  });
}

TEST(Reducer, ABackwardThatRaisesAnywhereSpoilsOnlyItsOwnStep) {
  const Members members(2);
  on_ranks(2, [&](int rank) {
    const Model model(members.communicator(rank));
    for (int fails_at = 0; fails_at < kParams; ++fails_at) {
      EXPECT_THAT(
          [&] { model.step(all(1), rank == 1 ? fails_at : -1); },
          ThrowsMessage<std::exception>(HasSubstr(rank == 1 ? "bad batch" : "raised on rank 1")));
      model.step(all(2 + (2 * rank)));
      model.expect_gradients(all(3));
    }
  });
}

TEST(Reducer, AMismatchLeavesTheCommunicatorUsable) {
  const Members members(2);
  on_ranks(2, [&](int rank) {
    const auto comm = members.communicator(rank);
    EXPECT_THROW(Model(comm, false, 40 + rank).reducer->share_state(rank == 0, true),
                 MismatchError);
    const Model model(comm);
    model.step(all(2 + (2 * rank)));
    model.expect_gradients(all(3));
  });
}

TEST(Reducer, AfterALossANewCommunicatorGoesOnAndANewcomerTakesTheSharedState) {
  const Members before(3);
  const Members after(3);
  on_ranks(3, [&](int rank) {
    auto model = std::make_unique<Model>(before.communicator(rank));
    for (int step = 0; step < 5; ++step) model->step(all(1));
    const SharedState learnt = model->state();
    if (rank == 0) {
      model = std::make_unique<Model>(after.communicator(rank));
      EXPECT_NE(model->state().ready_orders, learnt.ready_orders);
    } else {
      EXPECT_THAT([&] { model->step(all(1)); }, ThrowsMessage<std::exception>(HasSubstr("rank 0")));
      EXPECT_THAT([&] { model->step(all(1)); },
                  ThrowsMessage<DesyncError>(HasSubstr("cannot go on")));
      model->reducer->set_communicator(after.communicator(rank));
    }
    // Steps 6 to 9 include one in which the plan is rebuilt, which takes an extra round.
    for (int step = 0; step < 4; ++step) {
      model->step(all(1 + rank));
      model->expect_gradients(all(2));
    }
    EXPECT_EQ(model->state().steps, 9);
  });
}

}  // namespace
}  // namespace instep
