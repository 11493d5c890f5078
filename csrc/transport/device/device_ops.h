#pragma once

#include <functional>
#include <memory>
#include <span>

#include "transport/transport.h"

namespace instep {

// What the device transport needs of the devices. Only `drain` and `becomes_idle` make the host
// wait. Not thread safe.
class DeviceOps {
 public:
  virtual ~DeviceOps() = default;

  // Runs `queue_work` with the device's communication stream current, ordered after the stream that
  // was current before.
  virtual void on_comm_stream(c10::Device device, const std::function<void()>& queue_work) = 0;
  // Orders the current streams after the communication streams.
  virtual void wait_comm_stream() = 0;
  // Waits for the communication streams on the host instead, so that `wait_comm_stream` has nothing
  // to do, except during a graph capture.
  virtual void drain(Waiter& waiter) = 0;
  // Whether the communication streams are idle within `limit`.
  virtual bool becomes_idle(Seconds limit) const = 0;

  // As a Packer's, on the current stream; `flat` may have another floating dtype than the tensors.
  virtual void pack(std::span<const TensorRef> refs, std::optional<double> scale,
                    const at::Tensor& flat) = 0;
  virtual void unpack(const at::Tensor& flat, std::span<const TensorRef> refs) = 0;
  // The tag of the first tensor that `pack` has so far found not to be finite, since the last call.
  virtual std::optional<int64_t> take_non_finite() = 0;
};

// On instep's CUDA kernels where they apply, and otherwise on ATen's operations.
std::unique_ptr<DeviceOps> make_device_ops();

}  // namespace instep
