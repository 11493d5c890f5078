#pragma once

#include "comm/communicator.h"

namespace instep {

// Averages dense gradients where they lie. One that the transport cannot take as it is (another
// layout or dtype, a lazy conjugate, a subclass) goes through a temporary. Not thread safe.
class Means {
 public:
  // Real gradients travel as `wire_dtype` if there is one. With a `step`, the transport looks for
  // values that are not finite, and names them by a Suspect's tag.
  Means(Channel& channel, Shares shares, std::optional<at::ScalarType> wire_dtype,
        std::optional<uint64_t> step)
      : channel_(channel), shares_(std::move(shares)), wire_dtype_(wire_dtype), step_(step) {}

  const Shares& shares() const { return shares_; }
  Channel& channel() const { return channel_; }
  uint64_t bytes() const { return bytes_; }

  // Adds a gradient of `param` to the next exchange. If it is undefined or sparse, it is first
  // replaced by a dense one. After `send_to_owners`, that of a sharded parameter is taken away, and
  // `finish` gives the Shard its piece.
  void add(at::Tensor& gradient, const Param& param, size_t index);
  void send_to_owners() { sends_to_owners_ = true; }
  bool sends_to_owners() const { return sends_to_owners_; }
  // Starts an exchange of what was added.
  void start();
  // Each completes all of the transport's exchanges, as its namesake there does.
  void finish();
  void drain(Waiter& waiter);

 private:
  struct Detour {
    at::Tensor gradient;
    at::Tensor temporary;
  };
  struct Delivery {
    std::shared_ptr<Shard> shard;
    at::Tensor flat;
  };

  void deliver();

  Channel& channel_;
  const Shares shares_;
  const std::optional<at::ScalarType> wire_dtype_;
  const std::optional<uint64_t> step_;

  at::ScalarType wire_ = at::kFloat;  // of the parcels
  std::vector<Parcel> parcels_;
  std::vector<Detour> detours_;
  std::vector<Delivery> deliveries_;
  bool sends_to_owners_ = false;
  uint64_t bytes_ = 0;
};

// Fills `dense` from `gradient`, which may be undefined (zeros) or sparse.
void fill_from(const at::Tensor& dense, const at::Tensor& gradient);

}  // namespace instep
