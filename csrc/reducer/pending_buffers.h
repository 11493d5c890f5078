#pragma once

#include "comm/communicator.h"
#include "model/replica.h"

namespace instep {

// torch broadcasts the root's buffers at the first forward after a step, even one under no_grad.
// Here such a forward communicates nothing, so that one rank can evaluate alone. Instead the step
// ends by sending the root's values, which wait here while the rank's own stay in place for the
// user to read. Sparse buffers are left out. Not thread safe.
class PendingBuffers {
 public:
  // Collective. The ranks' buffers have the same shapes.
  void receive(Communicator& comm, const Replica& replica, int root);
  // Overwrites each buffer that nothing has changed since. The host does not wait for a device.
  void apply(const Replica& replica);
  // Whether, as far as this rank can tell, the values that were sent are those that rank 0 has now.
  // If all ranks say so, they need not travel again. Only on the CPU: a write through `.data` shows
  // in nothing but the values, and to compare those the host would wait for its device.
  bool are_current(const Replica& replica) const;
  // Overwrites every buffer, once all ranks have found them current.
  void overwrite(const Replica& replica);
  void clear();
  // For each device, this rank's bytes when the step ended, and the root's. Neither changes later.
  std::vector<std::pair<at::Tensor, at::Tensor>> flats() const;

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t version;
    size_t flat;
    int64_t first;  // byte
    int64_t bytes;
  };
  // The bytes of one device's buffers, end to end.
  struct Flat {
    at::Tensor own;  // version counters miss some writes, BatchNorm's among them
    at::Tensor roots;
  };

  bool is_root_ = false;
  std::optional<uint32_t> digest_;  // of the buffers, if rank 0 sent them all from the CPU
  std::vector<Entry> entries_;
  std::vector<Flat> flats_;
};

}  // namespace instep
