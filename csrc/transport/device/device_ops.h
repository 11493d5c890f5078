#pragma once

#include <functional>
#include <memory>
#include <span>

#include "transport/transport.h"

namespace instep {

// What the device transport needs of the devices. Only `drain` and `becomes_idle` make the host
// wait. Not thread safe.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  // Runs `queue_work` with the device's side stream current, ordered after the stream that was.
  virtual void aside(c10::Device device, const std::function<void()>& queue_work) = 0;
  // Orders the current streams after all that was put aside.
  virtual void rejoin() = 0;
  // Waits for it on the host instead, so that `rejoin` has nothing to do, except during a capture.
  virtual void drain(Waiter& waiter) = 0;
  // Whether all that was put aside ends within `limit`.
  virtual bool becomes_idle(Seconds limit) const = 0;

  // As a Packer's, on the current stream; `flat` may have another floating dtype than the parcels.
  virtual void pack(std::span<const Parcel> parcels, std::optional<double> scale,
                    const at::Tensor& flat) = 0;
  virtual void unpack(const at::Tensor& flat, std::span<const Parcel> parcels) = 0;
  // The tag of the first parcel that a pack has so far found not to be finite, since the last call.
  virtual std::optional<int64_t> take_suspect() = 0;
};

// On instep's CUDA kernels where they apply, and otherwise on ATen's operations.
std::unique_ptr<Accelerator> make_accelerator();

}  // namespace instep
