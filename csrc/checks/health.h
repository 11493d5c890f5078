// Warnings about the numbers themselves. Every rank draws them from the same headers.
#pragma once

#include "checks/device_checksum.h"
#include "comm/communicator.h"

namespace instep {

// Lets a warning through, and then only after gaps that double.
class RateLimit {
 public:
  bool is_open(uint64_t step) const { return step >= next_; }
  void close(uint64_t step) { next_ = step + std::exchange(gap_, gap_ * 2); }
  void close_for_good() { next_ = std::numeric_limits<uint64_t>::max(); }

 private:
  uint64_t next_ = 0;
  uint64_t gap_ = 100;
};

// Notices replicas drifting apart. Each step checksums one of kWindows windows of the planned CPU
// parameters, and a DeviceChecksum rolls over the rest. Only when ranks differ is everything
// compared.
class DriftCheck {
 public:
  static constexpr uint64_t kWindows = 80;

  void set_enabled(bool enabled) { enabled_ = enabled; }
  void replan(const Replica& replica);

  // Takes the step's checksum, unless it has been taken. The first forward is the time for it: some
  // methods give each rank its own weights between there and backward, and take them back after.
  void sample(const Replica& replica, uint64_t step);
  // Writes the step's checksum into `header`.
  void sign(Header& header, const Replica& replica, uint64_t step);
  void compare(const Headers& headers, Communicator& comm, const Replica& replica, uint64_t step);

 private:
  bool enabled_ = true;
  std::vector<const at::Tensor*> tensors_;  // the replica's, until it next changes
  std::vector<size_t> ends_;                // of each, in bytes laid end to end
  std::optional<uint64_t> sampled_step_;
  std::optional<uint64_t> checksum_;
  DeviceChecksum on_devices_;
  RateLimit limit_;
};

// Compares the parameters' bits across ranks. All ranks get the same account of the differences.
std::optional<Event> find_drift(Communicator& comm, const Replica& replica, bool with_frozen);

// Warns of the non-finite gradients that these headers name, if `limit` allows.
void warn_of_non_finite(const Headers& headers, const Replica& replica, uint64_t step,
                        RateLimit& limit, const Log& log);

}  // namespace instep
