#include "transport/c10d/c10d_group.h"

#include <ATen/record_function.h>

#include <atomic>
#include <future>

#include "transport/device/packing.h"
#include "transport/shm/collective_op.h"

namespace instep {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using NativeWork = c10::intrusive_ptr<c10d::Work>;

// Returns once `future` has completed, with a value or an error.
void await(c10::ivalue::Future& future, Waiter& waiter) {
  if (future.completed()) return;
  // torch's futures have no timed wait, so a standard one relays the news.
  auto relay = std::make_shared<std::promise<void>>();
  const std::future<void> done = relay->get_future();
  future.addCallback([relay](c10::ivalue::Future&) { relay->set_value(); });
  const Seconds since = now();
  while (done.wait_for(std::chrono::duration<double>(kTick)) != std::future_status::ready) {
    waiter.still_waiting(since);
  }
}

class C10dWork final : public Work {
 public:
  C10dWork(NativeWork native, std::shared_ptr<std::atomic<bool>> abandoned)
      : native_(std::move(native)), abandoned_(std::move(abandoned)) {
    try {
      if (native_) future_ = native_->getFuture();
    } catch (const std::exception&) {
      future_ = nullptr;  // futures are optional for a backend
    }
  }
  ~C10dWork() override {
    if (!is_done()) abandoned_->store(true);
  }

  bool is_done() override {
    return !native_ || (future_ ? future_->completed() : native_->isCompleted());
  }

  void wait(Waiter& waiter) override {
    // NCCL completes the future as soon as the collective is queued, and its `wait` only orders the
    // current stream, so the host does not wait for the device here.
    if (future_) await(*future_, waiter);
    try {
      RECORD_USER_SCOPE("instep::wait_for_collective");
      if (native_) native_->wait();
    } catch (const std::exception& error) {
      waiter.failed(error.what());
    }
  }

  void then(std::function<void()> callback) override {
    if (future_)
      future_->addCallback([call = std::move(callback)](c10::ivalue::Future&) { call(); });
  }

 private:
  const NativeWork native_;
  const std::shared_ptr<std::atomic<bool>> abandoned_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// ProcessGroup and Backend spell their collectives alike but share no base class.
template <typename C10d>
class C10dGroup : public Group {
 public:
  explicit C10dGroup(c10::intrusive_ptr<C10d> c10d) : c10d_(std::move(c10d)) {}

  int rank() const override { return c10d_->getRank(); }
  int size() const override { return c10d_->getSize(); }
  bool is_private() const override { return std::is_same_v<C10d, c10d::Backend>; }
  std::string backend_name(c10::Device device) const override {
    if constexpr (std::is_same_v<C10d, c10d::ProcessGroup>) {
      if (std::ranges::count(c10d_->getDeviceTypes(), device.type(), &c10::Device::type) > 0) {
        return c10d_->getBackend(device.type())->getBackendName();
      }
    }
    return {};
  }

  std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op) override {
    std::vector<at::Tensor> tensors{tensor};
    const OwnCollective own;
    return wrap(c10d_->allreduce(tensors));
  }

  std::unique_ptr<Work> sum_at(const at::Tensor& tensor, int root) override {
    // Gloo's reduce is no quicker than its all-reduce, and other backends may have none.
    if (!is_stream_ordered(tensor.device())) return reduce(tensor, Op::kSum);
    std::vector<at::Tensor> tensors{tensor};
    c10d::ReduceOptions options;
    options.rootRank = root;
    const OwnCollective own;
    return wrap(c10d_->reduce(tensors, options));
  }

  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    const OwnCollective own;
    return wrap(c10d_->broadcast(tensors, options));
  }

  std::unique_ptr<Work> gather(const at::Tensor& all, const at::Tensor& mine) override {
    std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
    std::vector<at::Tensor> inputs{mine};
    const OwnCollective own;
    return wrap(c10d_->allgather(outputs, inputs));
  }

 protected:
  std::unique_ptr<Work> wrap(NativeWork native) {
    return std::make_unique<C10dWork>(std::move(native), abandoned_);
  }

  c10::intrusive_ptr<C10d> c10d_;
  const std::shared_ptr<std::atomic<bool>> abandoned_ = std::make_shared<std::atomic<bool>>();
};

class OwnGroup final : public C10dGroup<c10d::Backend> {
 public:
  OwnGroup(Backend backend, Backend in_order)
      : C10dGroup(std::move(backend)), in_order_(std::move(in_order)) {}
  ~OwnGroup() override {
    if (!abandoned_->load()) return;
    (void)c10d_.release();
    (void)in_order_.release();
  }

  std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op op) override {
    // Gloo rounds after each addition, which is once if there are only two ranks.
    const at::ScalarType dtype = tensor.scalar_type();
    const bool suits_gloo =
        op == Op::kSum && at::isFloatingType(dtype) && (tensor.element_size() > 2 || size() <= 2);
    if (suits_gloo) return C10dGroup::reduce(tensor, op);
    return wrap(reduce_by_slices(tensor, op, {std::vector<double>(size(), 1)}));
  }

  bool has_mean(at::ScalarType dtype) const override { return dtype == at::kHalf; }
  std::unique_ptr<Work> mean(const at::Tensor& tensor, const Weights& weights) override {
    return wrap(reduce_by_slices(tensor, Op::kSum, weights));
  }

 private:
  // Each rank receives everybody's copy of one slice, combines them, and sends the result to all.
  // The backend's only thread runs the callback between the two collectives.
  NativeWork reduce_by_slices(const at::Tensor& tensor, Op op, const Weights& weights) {
    const at::Tensor whole = flat_view(tensor, at::kByte);
    const std::vector<size_t> rank_bytes = split_evenly(whole.nbytes(), size(), size());
    const size_t bytes = rank_bytes[rank()];
    const std::vector<int64_t> slices(rank_bytes.begin(), rank_bytes.end());
    const std::vector<int64_t> copies(size(), slices[rank()]);
    const at::Tensor mine = at::empty({size() * slices[rank()]}, at::kByte);
    swap(mine, whole, copies, slices)
        ->getFuture()
        ->addCallback([mine, bytes, op, weights, count = rank_bytes.size(),
                       number = number_of(tensor.scalar_type()).value()](c10::ivalue::Future&) {
          if (bytes == 0) return;
          auto* first = static_cast<std::byte*>(mine.data_ptr());
          std::vector<Term> terms(count);
          for (size_t i = 0; i < count; ++i) terms[i] = {first + (i * bytes), weights.factors[i]};
          kernels().combine(
              {number, op, terms.data(), count, weights.divisor, first, nullptr, bytes});
          for (size_t i = 1; i < count; ++i) std::memcpy(first + (i * bytes), first, bytes);
        });
    return swap(whole, mine, slices, copies);
  }

  // Takes the sizes by value, because Gloo moves from the lists that it is given.
  NativeWork swap(at::Tensor to, at::Tensor from, std::vector<int64_t> to_sizes,
                  std::vector<int64_t> from_sizes) {
    return in_order_->alltoall_base(to, from, to_sizes, from_sizes);
  }

  Backend in_order_;
};

}  // namespace

std::shared_ptr<Group> borrow_group(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  return std::make_shared<C10dGroup<c10d::ProcessGroup>>(std::move(group));
}

std::shared_ptr<Group> own_group(Backend backend, Backend in_order) {
  return std::make_shared<OwnGroup>(std::move(backend), std::move(in_order));
}

std::unique_ptr<Work> wrap_work(NativeWork native) {
  return std::make_unique<C10dWork>(std::move(native), std::make_shared<std::atomic<bool>>());
}

}  // namespace instep
