#pragma once

#include <functional>
#include <memory>

#include "transport/device/packing.h"

namespace instep {

// What the device transport needs of the devices. Only `drain` and `becomes_idle` make the host
// wait. Not thread safe.
class DeviceOps {
 public:
  virtual ~DeviceOps() = default;

  // Orders the device's communication stream after its current one.
  virtual void wait_for_inputs(c10::Device device) = 0;
  // Runs `queue_work` with the device's communication stream current.
  virtual void on_comm_stream(c10::Device device, const std::function<void()>& queue_work) = 0;
  // Orders the current streams after the communication streams.
  virtual void wait_comm_stream() = 0;
  // Waits for the communication streams on the host instead, so that `wait_comm_stream` has nothing
  // to do, except during a graph capture.
  virtual void drain(Waiter& waiter) = 0;
  // Whether the communication streams are idle within `limit`.
  virtual bool becomes_idle(Seconds limit) const = 0;

  // These three work on the current stream. `flat` is 1-D, and may have another floating dtype than
  // the pieces. A piece may lie at its own place in it.
  //
  // Copies the pieces' values times `scale`; zeros, whatever the values, if that is 0; their raw
  // bytes if there is none.
  virtual void pack(const Pieces& pieces, std::optional<double> scale, const at::Tensor& flat) = 0;
  virtual void unpack(const at::Tensor& flat, const Pieces& pieces) = 0;
  // As `pack`, but each piece stays where it lies.
  virtual void scale(const Pieces& pieces, double scale) = 0;
  // The tag of the first tensor that `pack` or `scale` has so far found not to be finite, since the
  // last call.
  virtual std::optional<int64_t> take_non_finite() = 0;
};

// On instep's CUDA kernels where they apply, and otherwise on ATen's operations.
std::unique_ptr<DeviceOps> make_device_ops();

}  // namespace instep
