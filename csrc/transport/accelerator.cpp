#include "transport/accelerator.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>

#include "kernels/device.h"
#include "transport/packing.h"
#include "transport/streams.h"

namespace instep {
namespace {

// The host is never this many extents ahead of the device.
constexpr size_t kRememberedTags = size_t{1} << 16;

class TorchAccelerator final : public Accelerator {
 public:
  void aside(c10::Device device, const std::function<void()>& queue_work) override {
    auto side = std::ranges::find(sides_, device, [](const Side& s) { return s.stream.device(); });
    if (side == sides_.end()) {
      // With priority, or the short kernels here would queue behind backward's long ones.
      const c10::impl::VirtualGuardImpl streams(device.type());
      side =
          sides_.insert(side, {streams.getStreamFromGlobalPool(device, /*isHighPriority=*/true)});
    }
    order_after(side->stream, current_stream(device));
    side->is_ahead = true;
    const c10::StreamGuard guard(side->stream);
    queue_work();
  }

  void rejoin() override {
    for (auto& [stream, is_ahead] : sides_) {
      if (std::exchange(is_ahead, false)) order_after(current_stream(stream.device()), stream);
    }
  }

  void pack(std::span<const Parcel> parcels, std::optional<double> scale,
            const at::Tensor& flat) override {
    if (!try_kernel(/*packs=*/true, parcels, scale, flat)) kAtenPacker.pack(parcels, scale, flat);
  }

  void unpack(const at::Tensor& flat, std::span<const Parcel> parcels) override {
    if (!try_kernel(/*packs=*/false, parcels, {}, flat)) kAtenPacker.unpack(flat, parcels);
  }

  std::optional<int64_t> take_suspect() override {
    if (suspect_ == nullptr) return std::nullopt;
    const uint64_t key = std::atomic_ref(*suspect_).load();
    if (key == kNoSuspect) return std::nullopt;
    std::atomic_ref(*suspect_).store(kNoSuspect);
    return tags_[key % kRememberedTags];
  }

 private:
  struct Side {
    c10::Stream stream;
    bool is_ahead = false;
  };

  bool try_kernel(bool packs, std::span<const Parcel> parcels, std::optional<double> scale,
                  const at::Tensor& flat) {
    if (!flat.is_cuda()) return false;
    const at::ScalarType own = dtype_behind(flat, parcels.front().tensor);
    const size_t width = c10::elementSize(own);
    // A replayed graph would report the tags of the step that was captured.
    const bool checks = scale && parcels.front().tag >= 0 && !is_capturing(flat.device());
    if (checks && tags_.empty()) {
      tags_.resize(kRememberedTags);
      suspect_ = new_suspect_cell();
    }
    extents_.clear();
    for (const auto& [tensor, tag, owner] : parcels) {
      auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
      const size_t count = tensor.nbytes() / width;
      for (size_t done = 0; done < count; done += kLongestExtent) {
        if (checks) tags_[(next_key_ + extents_.size()) % kRememberedTags] = tag;
        extents_.push_back({data + (done * width), std::min(kLongestExtent, count - done)});
      }
    }
    const PackJob job{packs,
                      number_of(own).value(),
                      number_of(flat.scalar_type()).value(),
                      extents_,
                      static_cast<std::byte*>(flat.mutable_data_ptr()),
                      scale.value_or(1),
                      checks ? suspect_ : nullptr,
                      next_key_};
    if (checks) next_key_ += extents_.size();
    return launch(job, flat.device().index(), current_stream(flat.device()).native_handle());
  }

  std::vector<Side> sides_;
  std::vector<Extent> extents_;
  uint64_t* suspect_ = nullptr;
  std::vector<int64_t> tags_;  // by key
  uint64_t next_key_ = 0;
};

}  // namespace

std::unique_ptr<Accelerator> make_accelerator() {
  return std::make_unique<TorchAccelerator>();
}

}  // namespace instep
