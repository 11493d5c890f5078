#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <vector>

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
  struct Sum {
    at::Tensor on_host;
    std::optional<c10::Event> is_there;
  };

  std::optional<uint64_t> collect(uint64_t step);
  void send_home(const at::Tensor& sum);

  std::vector<Sum> sums_;
  std::optional<uint64_t> started_;  // the step
};

}  // namespace instep
