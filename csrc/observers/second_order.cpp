#include <ATen/core/grad_mode.h>

#include "observers/observers.h"

namespace instep {
namespace {

// Averages one step's derivatives, one for each of `params`, in place and across ranks.
struct DerivativeAverager {
  void operator()(Tensors& derivatives) const {
    const auto live = reducer.lock();
    if (!live) throw Error("the wrapper that averaged these gradients no longer exists.");
    const at::NoGradGuard no_grad;
    try {
      live->exchange(OpKind::kSecondOrder, step, [&](StepContext& context, const Headers& all) {
        GradientAverager averager(*context.comm, Weights::normalized(std::vector(all.size(), 1.0)),
                                  {});
        for (size_t i = 0; i < params.size(); ++i) {
          averager.add(derivatives[i], context.replica.params().at(params[i]), params[i]);
        }
        averager.start();
        averager.finish(context.comm->watchdog(), /*on_host=*/false);
      });
    } catch (...) {
      throw_through_engine(std::current_exception());
    }
  }

  std::weak_ptr<Reducer> reducer;
  uint64_t step;
  std::shared_ptr<const int> token;
  std::vector<size_t> params;
};

// Declares `means` to be the means over ranks of `inputs`. The derivative is the same operation, so
// it can be differentiated again.
void attach_mean(const Tensors& inputs, const Tensors& means, double scale,
                 const DerivativeAverager& average) {
  attach_backward(inputs, means, [scale, average](const Tensors& upstream) {
    Tensors derivatives;
    for (const at::Tensor& tensor : upstream) {
      derivatives.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
    }
    average(derivatives);
    if (at::GradMode::is_enabled()) attach_mean(upstream, derivatives, 1, average);
    if (scale != 1) {
      for (at::Tensor& derivative : derivatives) derivative = derivative.mul(scale);
    }
    return derivatives;
  });
}

class SecondOrder final : public StepObserver {
 public:
  explicit SecondOrder(std::weak_ptr<Reducer> reducer) : reducer_(std::move(reducer)) {}

  void on_begin(Replica&, Header& begin) override {
    creates_graph_ = at::GradMode::is_enabled();
    if (creates_graph_) begin.flags |= Header::kWhole;
    // A backward through averaged gradients has an exchange of its own to make first.
    if (creates_graph_ || token_.use_count() > 1) begin.hold = Hold::kSecondOrder;
  }

  // Takes the gradients that carry a graph away, and leaves plain copies to be averaged.
  void on_backward_end(Replica& replica) override {
    own_.resize(creates_graph_ ? replica.params().size() : 0);
    for (size_t i = 0; i < own_.size(); ++i) {
      at::Tensor& gradient = replica.params()[i].grad();
      if (gradient.defined() && gradient.requires_grad() && replica.params()[i].is_dirty) {
        own_[i] = std::exchange(gradient, gradient.detach().clone());
      }
    }
  }

  // Makes each averaged gradient a function of this rank's own. The derivative of a mean is the
  // mean of the derivatives.
  void on_averaged(Step& step) override {
    if (own_.empty()) return;
    DerivativeAverager average{reducer_, step.comm().progress().steps, token_};
    Tensors inputs;
    Tensors means;
    for (size_t i = 0; i < own_.size(); ++i) {
      if (!step.end_round().has_state(i, kDirty | kDense)) continue;
      at::Tensor& gradient = step.params()[i].grad();
      // It may be a view of a bucket, which the next step would overwrite under the graph.
      means.push_back(gradient = gradient.detach().clone());
      inputs.push_back(own_[i].defined() && own_[i].layout() == at::kStrided ? own_[i]
                                                                             : at::Tensor());
      average.params.push_back(i);
    }
    if (!means.empty()) attach_mean(inputs, means, step.share() * step.comm().size(), average);
    reducer_.lock()->expect_backward(means, /*arms=*/false);
  }

  void on_end() override { own_.clear(); }

 private:
  const std::weak_ptr<Reducer> reducer_;
  // Shared with every live graph that differentiates averaged gradients.
  const std::shared_ptr<const int> token_ = std::make_shared<const int>();
  bool creates_graph_ = false;
  Tensors own_;  // by parameter
};

}  // namespace

std::shared_ptr<StepObserver> make_second_order(std::weak_ptr<Reducer> reducer) {
  return std::make_shared<SecondOrder>(std::move(reducer));
}

}  // namespace instep
