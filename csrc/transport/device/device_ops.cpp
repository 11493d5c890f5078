#include "transport/device/device_ops.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <deque>

#include "kernels/device.h"
#include "transport/device/streams.h"

namespace instep {
namespace {

const DeviceKernels* kernels_for(c10::Device device) {
  static const DeviceKernels cuda;
  if (!device.is_privateuseone()) return device.is_cuda() ? &cuda : nullptr;
  static const void* const exported = dlsym(RTLD_DEFAULT, "instep_privateuse1_kernels");
  return static_cast<const DeviceKernels*>(exported);
}

// Copies flags for non-finite values from the devices to the host, which never waits for them.
class FiniteCheck {
 public:
  // `flags` has one element for each tag, which the current stream makes nonzero if that tensor is
  // not finite.
  void add(const at::Tensor& flags, std::vector<int64_t> tags) {
    unsent_.emplace_back(flags, std::move(tags));
  }

  // The same, with flags that ATen's operations compute from the tensors.
  void inspect(const Pieces& pieces) {
    std::vector<at::Tensor> views;
    std::vector<int64_t> tags;
    for (const Piece& piece : pieces) {
      views.push_back(piece.view(at::kFloat));
      tags.push_back(piece.ref.tag);
    }
    // The largest magnitude cannot overflow, and times zero it is NaN unless it is finite.
    const auto largest = at::_foreach_norm(views, std::numeric_limits<double>::infinity());
    add(at::stack(largest).mul_(0).isnan(), std::move(tags));
  }

  // Copies that device's flags to the host. The current stream must be ordered after them.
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
    for (const at::Tensor& part : flags) record_stream("instep::free_flags", part);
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
  void wait_for_inputs(c10::Device device) override {
    wait_stream("instep::wait_for_inputs", comm_stream(device).stream, current_stream(device));
  }

  void on_comm_stream(c10::Device device, const std::function<void()>& queue_work) override {
    CommStream& comm = comm_stream(device);
    comm.is_ahead = true;
    const c10::StreamGuard guard(comm.stream);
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

  void pack(const Pieces& pieces, std::optional<double> scale, const at::Tensor& flat) override {
    RECORD_USER_SCOPE("instep::pack");
    const bool checks = is_checked(pieces, scale);
    if (try_kernel(/*packs=*/true, checks, pieces, scale, flat)) return;
    if (checks) finite_.inspect(pieces);
    flat.defined() ? pack_with_aten(pieces, scale, flat)
                   : scale_with_aten(pieces, scale.value_or(1));
  }

  void unpack(const at::Tensor& flat, const Pieces& pieces) override {
    RECORD_USER_SCOPE("instep::unpack");
    if (!try_kernel(/*packs=*/false, /*checks=*/false, pieces, {}, flat)) {
      unpack_with_aten(flat, pieces);
    }
  }

  void scale(const Pieces& pieces, double scale) override { pack(pieces, scale, {}); }

  std::optional<int64_t> take_non_finite() override { return finite_.take_non_finite(); }

 private:
  struct CommStream {
    c10::Stream stream;
    bool is_ahead = false;
  };

  CommStream& comm_stream(c10::Device device) {
    const auto found = std::ranges::find(comm_streams_, device,
                                         [](const CommStream& s) { return s.stream.device(); });
    if (found != comm_streams_.end()) return *found;
    // With priority, or the short kernels here would queue behind backward's long ones.
    const c10::impl::VirtualGuardImpl streams(device.type());
    comm_streams_.push_back({streams.getStreamFromGlobalPool(device, /*isHighPriority=*/true)});
    return comm_streams_.back();
  }

  static bool is_checked(const Pieces& pieces, std::optional<double> scale) {
    const auto& [tensor, tag] = pieces.front().ref;
    // A replayed graph would report the tags of the step that was captured.
    return scale.value_or(0) != 0 && tag >= 0 && !is_capturing(tensor.device());
  }

  void send_flags(c10::Stream comm) {
    const c10::StreamGuard guard(comm);
    finite_.send(comm.device());
  }

  bool try_kernel(bool packs, bool checks, const Pieces& pieces, std::optional<double> scale,
                  const at::Tensor& flat) {
    const at::Tensor& first = pieces.front().ref.tensor;
    const DeviceKernels* found = kernels_for(first.device());
    if (found == nullptr) return false;
    const c10::DeviceGuard guard(first.device());  // or the thread would stay on that device
    if (!found->exist_for(first.device().index())) return false;
    const at::ScalarType wire = c10::toRealValueType((flat.defined() ? flat : first).scalar_type());
    const at::ScalarType own = dtype_behind(wire, first);
    const size_t width = c10::elementSize(own);
    std::vector<Extent> extents;
    std::vector<int64_t> tags;
    for (const auto& [ref, start, length, offset] : pieces) {
      auto* data = static_cast<std::byte*>(ref.tensor.mutable_data_ptr()) + (start * width);
      const auto count = static_cast<size_t>(length);
      for (size_t done = 0; done < count; done += kLongestExtent) {
        extents.push_back(
            {data + (done * width), std::min(kLongestExtent, count - done), offset + done});
        tags.push_back(ref.tag);
      }
    }
    const at::Tensor flags =
        checks ? at::zeros({std::ssize(tags)}, first.options().dtype(at::kBool)) : at::Tensor();
    const PackJob job{packs,
                      number_of(own).value(),
                      number_of(wire).value(),
                      extents,
                      flat.defined() ? static_cast<std::byte*>(flat.mutable_data_ptr()) : nullptr,
                      scale.value_or(1),
                      checks ? flags.mutable_data_ptr<bool>() : nullptr};
    if (!found->queue(job, current_stream(first.device()).native_handle())) return false;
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
