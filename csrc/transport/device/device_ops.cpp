#include "transport/device/device_ops.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <deque>

#include "kernels/device.h"
#include "transport/device/packing.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

// Copies flags for non-finite values from the devices to the host, which never waits for them.
class FiniteCheck {
 public:
  // `flags` has one element for each tag, which the current stream makes nonzero if that tensor is
  // not finite.
  void add(const at::Tensor& flags, std::vector<int64_t> tags) {
    unsent_.emplace_back(flags, std::move(tags));
  }

  // The same, with flags that ATen's operations compute from the tensors.
  void inspect(std::span<const TensorRef> refs) {
    std::vector<at::Tensor> views;
    std::vector<int64_t> tags;
    for (const TensorRef& ref : refs) {
      views.push_back(flat_view(ref.tensor, c10::toRealValueType(ref.tensor.scalar_type())));
      tags.push_back(ref.tag);
    }
    // The largest magnitude cannot overflow, and times zero it is NaN unless it is finite.
    const auto largest = at::_foreach_norm(views, std::numeric_limits<double>::infinity());
    add(at::stack(largest).mul_(0).isnan(), std::move(tags));
  }

  // Copies that device's flags to the host. The stream that computed them must be current.
  void send(c10::Device device) {
    std::vector<at::Tensor> flags;
    std::vector<int64_t> tags;
    std::erase_if(unsent_, [&](const auto& entry) {
      if (entry.flags.device() != device) return false;
      flags.push_back(entry.flags);
      tags.insert(tags.end(), entry.tags.begin(), entry.tags.end());
      return true;
    });
    if (!flags.empty()) sent_.emplace_back(at::cat(flags), std::move(tags));
  }

  std::optional<int64_t> take_non_finite() {
    std::optional<int64_t> non_finite;
    if (sent_.empty() || is_capturing(sent_.front().flags.device())) return non_finite;
    for (; !sent_.empty(); sent_.pop_front()) {
      const at::Tensor arrived = sent_.front().flags.get();
      if (!arrived.defined()) break;
      const std::span<const bool> flags(arrived.const_data_ptr<bool>(), arrived.numel());
      const auto first = std::ranges::find(flags, true);
      if (!non_finite && first != flags.end())
        non_finite = sent_.front().tags[first - flags.begin()];
    }
    return non_finite;
  }

 private:
  template <typename Flags>
  struct Tagged {
    // NOLINTNEXTLINE(modernize-pass-by-value): a HostCopy only reads it
    Tagged(const at::Tensor& on_device, std::vector<int64_t> in_order)
        : flags(on_device), tags(std::move(in_order)) {}

    Flags flags;
    std::vector<int64_t> tags;
  };

  std::vector<Tagged<at::Tensor>> unsent_;
  std::deque<Tagged<HostCopy>> sent_;
};

class TorchDeviceOps final : public DeviceOps {
 public:
  void on_comm_stream(c10::Device device, const std::function<void()>& queue_work) override {
    auto comm = std::ranges::find(comm_streams_, device,
                                  [](const CommStream& s) { return s.stream.device(); });
    if (comm == comm_streams_.end()) {
      // With priority, or the short kernels here would queue behind backward's long ones.
      const c10::impl::VirtualGuardImpl streams(device.type());
      comm = comm_streams_.insert(
          comm, {streams.getStreamFromGlobalPool(device, /*isHighPriority=*/true)});
    }
    wait_stream("instep::wait_for_inputs", comm->stream, current_stream(device));
    comm->is_ahead = true;
    const c10::StreamGuard guard(comm->stream);
    queue_work();
  }

  void wait_comm_stream() override {
    for (auto& [stream, is_ahead] : comm_streams_) {
      if (!std::exchange(is_ahead, false)) continue;
      wait_stream("instep::wait_for_results", current_stream(stream.device()), stream);
      send_flags(stream);
    }
  }

  void drain(Waiter& waiter) override {
    for (auto& [stream, is_ahead] : comm_streams_) {
      if (!is_ahead || is_capturing(stream.device())) continue;
      poll_stream("instep::wait_on_host", stream, waiter);
      is_ahead = false;
      send_flags(stream);
    }
  }

  bool becomes_idle(Seconds limit) const override {
    StreamSet streams;
    for (const CommStream& comm : comm_streams_) streams.add(comm.stream);
    return streams.become_idle(limit);
  }

  void pack(std::span<const TensorRef> refs, std::optional<double> scale,
            const at::Tensor& flat) override {
    // A replayed graph would report the tags of the step that was captured.
    const bool checks =
        scale.value_or(0) != 0 && refs.front().tag >= 0 && !is_capturing(flat.device());
    if (try_kernel(/*packs=*/true, checks, refs, scale, flat)) return;
    if (checks) finite_.inspect(refs);
    kAtenPacker.pack(refs, scale, flat);
  }

  void unpack(const at::Tensor& flat, std::span<const TensorRef> refs) override {
    if (!try_kernel(/*packs=*/false, /*checks=*/false, refs, {}, flat)) {
      kAtenPacker.unpack(flat, refs);
    }
  }

  std::optional<int64_t> take_non_finite() override { return finite_.take_non_finite(); }

 private:
  struct CommStream {
    c10::Stream stream;
    bool is_ahead = false;
  };

  void send_flags(c10::Stream comm) {
    const c10::StreamGuard guard(comm);
    finite_.send(comm.device());
  }

  bool try_kernel(bool packs, bool checks, std::span<const TensorRef> refs,
                  std::optional<double> scale, const at::Tensor& flat) {
    if (!flat.is_cuda() || !has_kernels_for(flat.device().index())) return false;
    const at::ScalarType own = dtype_behind(flat, refs.front().tensor);
    const size_t width = c10::elementSize(own);
    std::vector<Extent> extents;
    std::vector<int64_t> tags;
    for (const auto& [tensor, tag] : refs) {
      auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
      const size_t count = tensor.nbytes() / width;
      for (size_t done = 0; done < count; done += kLongestExtent) {
        extents.push_back({data + (done * width), std::min(kLongestExtent, count - done)});
        tags.push_back(tag);
      }
    }
    const at::Tensor flags =
        checks ? at::zeros({std::ssize(tags)}, flat.options().dtype(at::kBool)) : at::Tensor();
    const PackJob job{packs,
                      number_of(own).value(),
                      number_of(flat.scalar_type()).value(),
                      extents,
                      static_cast<std::byte*>(flat.mutable_data_ptr()),
                      scale.value_or(1),
                      checks ? flags.mutable_data_ptr<bool>() : nullptr};
    if (!launch(job, current_stream(flat.device()).native_handle())) return false;
    if (checks) finite_.add(flags, std::move(tags));
    return true;
  }

  std::vector<CommStream> comm_streams_;
  FiniteCheck finite_;
};

}  // namespace

std::unique_ptr<DeviceOps> make_device_ops() {
  return std::make_unique<TorchDeviceOps>();
}

}  // namespace instep
