#include "transport/c10d/c10d_group.h"

#include <ATen/record_function.h>

#include <atomic>
#include <future>

#include "transport/device/packing.h"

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

// A collective that the backend would not issue.
class RefusedWork final : public Work {
 public:
  explicit RefusedWork(std::string what) : what_(std::move(what)) {}

  bool is_done() override { return true; }
  void wait(Waiter& waiter) override { waiter.failed(what_); }
  void then(std::function<void()> callback) override { callback(); }

 private:
  const std::string what_;
};

// ProcessGroup and Backend spell their collectives alike but share no base class.
template <typename C10d>
class C10dGroup : public Group {
 public:
  explicit C10dGroup(c10::intrusive_ptr<C10d> c10d) : c10d_(std::move(c10d)) {}

  int rank() const override { return c10d_->getRank(); }
  int size() const override { return c10d_->getSize(); }
  bool is_private() const override { return std::is_same_v<C10d, c10d::Backend>; }

  std::unique_ptr<Work> reduce(const at::Tensor& tensor, Op) override {
    std::vector<at::Tensor> tensors{tensor};
    return issue([&] { return c10d_->allreduce(tensors); });
  }

  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return issue([&] { return c10d_->broadcast(tensors, options); });
  }

  std::unique_ptr<Work> gather(const at::Tensor& all, const at::Tensor& mine) override {
    std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
    std::vector<at::Tensor> inputs{mine};
    return issue([&] { return c10d_->allgather(outputs, inputs); });
  }

 protected:
  // Once a peer on another host has died, NCCL throws from the next call. That failure goes to the
  // Waiter like any other, which names the rank.
  std::unique_ptr<Work> issue(const std::function<NativeWork()>& call) {
    try {
      const OwnCollective own;
      return wrap(call());
    } catch (const c10::DistError& error) {
      return std::make_unique<RefusedWork>(error.what_without_backtrace());
    }
  }

  std::unique_ptr<Work> wrap(NativeWork native) {
    return std::make_unique<C10dWork>(std::move(native), abandoned_);
  }

  c10::intrusive_ptr<C10d> c10d_;
  const std::shared_ptr<std::atomic<bool>> abandoned_ = std::make_shared<std::atomic<bool>>();
};

// torch 2.13 renamed these calls.
template <typename C10d>
NativeWork reduce_scatter_rows(C10d& group, Group::Tensors rows, Group::Tensors all) {
  if constexpr (requires { group.reduce_scatter_single(rows[0], all[0]); }) {
    return all.size() == 1 ? group.reduce_scatter_single(rows[0], all[0])
                           : group.reduce_scatter_single_coalesced(rows, all);
  } else {
    return all.size() == 1 ? group._reduce_scatter_base(rows[0], all[0])
                           : group.reduce_scatter_tensor_coalesced(rows, all);
  }
}

template <typename C10d>
NativeWork all_gather_rows(C10d& group, Group::Tensors all, Group::Tensors rows) {
  if constexpr (requires { group.all_gather_single(all[0], rows[0]); }) {
    return all.size() == 1 ? group.all_gather_single(all[0], rows[0])
                           : group.all_gather_single_coalesced(all, rows);
  } else {
    return all.size() == 1 ? group._allgather_base(all[0], rows[0])
                           : group.allgather_into_tensor_coalesced(all, rows);
  }
}

class UsersGroup final : public C10dGroup<c10d::ProcessGroup> {
 public:
  using C10dGroup::C10dGroup;

  std::string backend_name(c10::Device device) const override {
    if (std::ranges::count(c10d_->getDeviceTypes(), device.type(), &c10::Device::type) == 0)
      return {};
    return c10d_->getBackend(device.type())->getBackendName();
  }

  std::unique_ptr<Work> sum(const Tensors& tensors) override {
    Tensors copy = tensors;
    return issue([&] { return c10d_->allreduce_coalesced(copy); });
  }

  std::unique_ptr<Work> sum_at(const at::Tensor& tensor, int root) override {
    Tensors tensors{tensor};
    c10d::ReduceOptions options;
    options.rootRank = root;
    return issue([&] { return c10d_->reduce(tensors, options); });
  }

  std::unique_ptr<Work> sum_rows(const Tensors& tensors) override {
    return issue([&] { return reduce_scatter_rows(*c10d_, own_rows(tensors), tensors); });
  }

  std::unique_ptr<Work> gather_rows(const Tensors& tensors) override {
    return issue([&] { return all_gather_rows(*c10d_, tensors, own_rows(tensors)); });
  }

 private:
  Tensors own_rows(const Tensors& tensors) const {
    Tensors rows;
    for (const at::Tensor& tensor : tensors) {
      const int64_t length = tensor.numel() / size();
      rows.push_back(tensor.narrow(0, rank() * length, length));
    }
    return rows;
  }
};

// Work that has something left to do on the thread that first waits for it.
class FinishedOnWait final : public Work {
 public:
  FinishedOnWait(std::unique_ptr<Work> work, std::function<void()> finish)
      : work_(std::move(work)), finish_(std::move(finish)) {}

  bool is_done() override { return work_->is_done(); }
  void wait(Waiter& waiter) override {
    work_->wait(waiter);
    if (finish_) std::exchange(finish_, {})();
  }
  void then(std::function<void()> callback) override { work_->then(std::move(callback)); }

 private:
  const std::unique_ptr<Work> work_;
  std::function<void()> finish_;
};

// One rank's slice of a tensor, as every rank has it.
struct SliceCopies {
  at::Tensor copies;  // bytes, with a row for each rank
  Number number;
  Op op;
  Weights weights;

  std::byte* row(size_t rank) const {
    return static_cast<std::byte*>(copies.data_ptr()) + (rank * row_bytes());
  }
  size_t row_bytes() const { return copies.nbytes() / weights.factors.size(); }

  void combine_into(std::byte* result) const {
    if (row_bytes() == 0) return;
    std::vector<Term> terms(weights.factors.size());
    for (size_t i = 0; i < terms.size(); ++i) terms[i] = {row(i), weights.factors[i]};
    kernels().combine(
        {number, op, terms.data(), terms.size(), weights.divisor, result, nullptr, row_bytes()});
  }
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

  std::unique_ptr<Work> reduce_scatter(const at::Tensor& tensor, const RankBytes& rank_bytes, Op op,
                                       const Weights& weights) override {
    const at::Tensor whole = flat_view(tensor, at::kByte);
    const at::Tensor own = part_of(whole, rank_bytes);
    if (std::ranges::max(rank_bytes) * size() <= 2 * whole.nbytes()) {
      auto [slice, sent] = send_slices(*c10d_, tensor, rank_bytes, op, weights);
      return std::make_unique<FinishedOnWait>(wrap(sent), [slice, own] {
        slice.combine_into(static_cast<std::byte*>(own.data_ptr()));
      });
    }
    // One owner's link would be the limit. So all ranks reduce even slices, and pass them on.
    const RankBytes slices = split_evenly(whole.nbytes(), size(), size());
    auto [slice, sent] = send_slices(*in_order_, tensor, slices, op, weights);
    sent->getFuture()->addCallback(
        [slice](c10::ivalue::Future&) { slice.combine_into(slice.row(0)); });
    return wrap(swap(*in_order_, own,
                     slice.copies.narrow(0, 0, static_cast<int64_t>(slices[rank()])),
                     overlaps(slices, start_of(rank_bytes, rank()), rank_bytes[rank()]),
                     overlaps(rank_bytes, start_of(slices, rank()), slices[rank()])));
  }

  std::unique_ptr<Work> all_gather(const at::Tensor& tensor, const RankBytes& rank_bytes) override {
    if (std::ranges::max(rank_bytes) == tensor.nbytes())
      return Group::all_gather(tensor, rank_bytes);
    const at::Tensor whole = flat_view(tensor, at::kByte);
    return wrap(swap(*c10d_, whole, part_of(whole, rank_bytes).repeat({size()}), rank_bytes,
                     RankBytes(size(), rank_bytes[rank()])));
  }

 private:
  at::Tensor part_of(const at::Tensor& bytes, const RankBytes& rank_bytes) const {
    return bytes.narrow(0, static_cast<int64_t>(start_of(rank_bytes, rank())),
                        static_cast<int64_t>(rank_bytes[rank()]));
  }

  std::pair<SliceCopies, NativeWork> send_slices(c10d::Backend& on, const at::Tensor& tensor,
                                                 const RankBytes& slices, Op op,
                                                 const Weights& weights) const {
    const size_t bytes = slices[rank()];
    const at::Tensor copies = at::empty({static_cast<int64_t>(size() * bytes)}, at::kByte);
    return {{copies, number_of(tensor.scalar_type()).value(), op, weights},
            swap(on, copies, flat_view(tensor, at::kByte), RankBytes(size(), bytes), slices)};
  }

  // Each rank receives everybody's copy of one slice, combines them, and sends the result to all.
  // The backend's only thread runs the callback between the two collectives.
  NativeWork reduce_by_slices(const at::Tensor& tensor, Op op, const Weights& weights) {
    const RankBytes slices = split_evenly(tensor.nbytes(), size(), size());
    auto [slice, sent] = send_slices(*in_order_, tensor, slices, op, weights);
    sent->getFuture()->addCallback([slice](c10::ivalue::Future&) {
      slice.combine_into(slice.row(0));
      for (size_t i = 1; slice.row_bytes() > 0 && i < slice.weights.factors.size(); ++i) {
        std::memcpy(slice.row(i), slice.row(0), slice.row_bytes());
      }
    });
    return swap(*in_order_, flat_view(tensor, at::kByte), slice.copies, slices,
                RankBytes(size(), slices[rank()]));
  }

  static NativeWork swap(c10d::Backend& on, at::Tensor to, at::Tensor from,
                         const RankBytes& to_bytes, const RankBytes& from_bytes) {
    std::vector<int64_t> to_sizes(to_bytes.begin(), to_bytes.end());
    std::vector<int64_t> from_sizes(from_bytes.begin(), from_bytes.end());
    return on.alltoall_base(to, from, to_sizes, from_sizes);
  }

  Backend in_order_;
};

}  // namespace

std::shared_ptr<Group> borrow_group(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  return std::make_shared<UsersGroup>(std::move(group));
}

std::shared_ptr<Group> own_group(Backend backend, Backend in_order) {
  return std::make_shared<OwnGroup>(std::move(backend), std::move(in_order));
}

std::unique_ptr<Work> wrap_work(NativeWork native) {
  return std::make_unique<C10dWork>(std::move(native), std::make_shared<std::atomic<bool>>());
}

}  // namespace instep
