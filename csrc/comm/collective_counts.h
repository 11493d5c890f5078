// Counts the collectives that this process issues through c10d, on any backend.
//
// A backend's own sequence number would not do: it does not say which thread issued a collective,
// and on some backends it counts sends and receives, in which ranks rightly differ. So this watches
// the dispatcher, from the first time that any wrapper needs to know. Thread safe.
#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace instep {

// The kinds of device that a collective's tensors can be on. A group has one backend for each.
struct DeviceKinds {
  bool cpu = false;
  bool accelerator = false;

  bool any() const { return cpu || accelerator; }
  bool operator==(const DeviceKinds&) const = default;
};

void start_counting_collectives();
// By the calling thread, on any group.
uint64_t collectives_of_thread(DeviceKinds kinds);
// From inside any backward, on any group.
uint64_t collectives_in_backward(DeviceKinds kinds);

// Counts those on one group, by any thread, for as long as it lives.
class GroupCounter {
 public:
  // `group` is the address of the c10d::ProcessGroup. `users` is where to count the collectives
  // that are not instep's own.
  GroupCounter(const void* group, std::shared_ptr<std::atomic<uint64_t>> users);
  GroupCounter(const GroupCounter&) = delete;
  GroupCounter& operator=(const GroupCounter&) = delete;
  ~GroupCounter();

  // Counts only collectives on these kinds of device from now on. At first it counts none.
  void set_kinds(DeviceKinds kinds);
  uint64_t all() const { return all_; }
  // The name of the user's latest collective, such as "allreduce".
  std::string latest() const;

  // Called by the dispatcher.
  static void count(const void* group, bool is_cpu, const std::string& name);

 private:
  const void* const group_;
  const std::shared_ptr<std::atomic<uint64_t>> users_;
  std::atomic<uint64_t> all_ = 0;
  // Behind the lock on the list of counters.
  DeviceKinds kinds_;
  const std::string* latest_ = nullptr;
};

}  // namespace instep
