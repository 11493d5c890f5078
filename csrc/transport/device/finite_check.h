#pragma once

#include <deque>

#include "transport/device/streams.h"
#include "transport/transport.h"

namespace instep {

// Carries the news of values that are not finite from the devices to the host, which never waits
// for it. Not thread safe.
class FiniteCheck {
 public:
  // `flags` has one element for each tag, which the current stream makes nonzero if that parcel is
  // not finite.
  void add(at::Tensor flags, std::vector<int64_t> tags);
  // The same, with flags that ATen's operations compute from the parcels.
  void inspect(std::span<const Parcel> parcels);
  // Copies the flags that were added on that device to the host, on the stream that they were.
  void send(c10::Device device);
  // The first tag that has arrived flagged, since the last call.
  std::optional<int64_t> take_suspect();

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
