#pragma once

#include <deque>

#include "transport/device/streams.h"
#include "transport/transport.h"

namespace instep {

// Copies flags for non-finite values from the devices to the host, which never waits for them. Not
// thread safe.
class FiniteCheck {
 public:
  // `flags` has one element for each tag, which the current stream makes nonzero if that tensor is
  // not finite.
  void add(at::Tensor flags, std::vector<int64_t> tags);
  // The same, with flags that ATen's operations compute from the tensors.
  void inspect(std::span<const TensorRef> refs);
  // Copies the flags that were added on that device to the host. The stream that computed them must
  // be current.
  void send(c10::Device device);
  // The first tag that has arrived flagged, since the last call.
  std::optional<int64_t> take_non_finite();

 private:
  struct Flags {
    at::Tensor flags;
    std::vector<int64_t> tags;
  };
  struct Sent {
    Sent(const at::Tensor& on_device, std::vector<int64_t> in_order)
        : flags(on_device), tags(std::move(in_order)) {}

    HostCopy flags;
    std::vector<int64_t> tags;
  };

  std::vector<Flags> unsent_;
  std::deque<Sent> sent_;
};

}  // namespace instep
