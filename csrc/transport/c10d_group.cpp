#include "transport/c10d_group.h"

#include <atomic>

#include "transport/future_wait.h"

namespace instep {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

class C10dPending final : public Pending {
 public:
  C10dPending(Work work, std::shared_ptr<std::atomic<bool>> abandoned)
      : work_(std::move(work)), abandoned_(std::move(abandoned)) {
    try {
      if (work_) future_ = work_->getFuture();
    } catch (const std::exception&) {
      future_ = nullptr;  // futures are optional for a backend
    }
  }
  ~C10dPending() override {
    if (!is_done()) abandoned_->store(true);
  }

  bool is_done() override {
    return !work_ || (future_ ? future_->completed() : work_->isCompleted());
  }

  void wait(Waiter& waiter) override {
    // NCCL completes the future as soon as the collective is queued, and its `wait` only orders the
    // current stream, so the host does not wait for the device here.
    if (future_) await(*future_, waiter);
    try {
      if (work_) work_->wait();
    } catch (const std::exception& error) {
      waiter.failed(error.what());
    }
  }

 private:
  const Work work_;
  const std::shared_ptr<std::atomic<bool>> abandoned_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// ProcessGroup and Backend spell their collectives alike but share no base class.
template <typename C10d>
class C10dGroup final : public Group {
 public:
  explicit C10dGroup(c10::intrusive_ptr<C10d> c10d) : c10d_(std::move(c10d)) {}
  ~C10dGroup() override {
    if (std::is_same_v<C10d, c10d::Backend> && abandoned_->load()) (void)c10d_.release();
  }

  int rank() const override { return c10d_->getRank(); }
  int size() const override { return c10d_->getSize(); }

  std::unique_ptr<Pending> sum(const at::Tensor& tensor) override {
    std::vector<at::Tensor> tensors{tensor};
    return pending(c10d_->allreduce(tensors));
  }

  std::unique_ptr<Pending> broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return pending(c10d_->broadcast(tensors, options));
  }

  std::unique_ptr<Pending> gather(const at::Tensor& all, const at::Tensor& mine) override {
    std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
    std::vector<at::Tensor> inputs{mine};
    return pending(c10d_->allgather(outputs, inputs));
  }

 private:
  std::unique_ptr<Pending> pending(Work work) {
    return std::make_unique<C10dPending>(std::move(work), abandoned_);
  }

  c10::intrusive_ptr<C10d> c10d_;
  const std::shared_ptr<std::atomic<bool>> abandoned_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace

std::shared_ptr<Group> borrow_group(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  return std::make_shared<C10dGroup<c10d::ProcessGroup>>(std::move(group));
}

std::shared_ptr<Group> own_group(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_shared<C10dGroup<c10d::Backend>>(std::move(backend));
}

}  // namespace instep
