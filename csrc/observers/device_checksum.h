#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <optional>
#include <vector>

#include "transport/device/streams.h"

namespace instep {

// A rolling checksum of tensors on accelerators, for which the host never waits. Every kPeriod
// steps the devices start on the next of kWindows windows, and the last one's result is collected.
class DeviceChecksum {
 public:
  static constexpr uint64_t kPeriod = 8;
  static constexpr uint64_t kWindows = 10;

  static bool is_due(uint64_t step) { return step % kPeriod == 0; }
  // For a step that is due. Gives nothing if the last result is missing, or not there yet. The
  // tensors are plain blocks of memory.
  std::optional<uint64_t> advance(const std::vector<at::Tensor>& tensors, uint64_t step);

 private:
  std::optional<uint64_t> collect(uint64_t step);

  std::deque<HostCopy> sums_;
  std::optional<uint64_t> started_;  // the step
};

}  // namespace instep
