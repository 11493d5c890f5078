#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/serialize.h"
#include "transport/waiter.h"

namespace instep {

// Small messages from every rank to every rank, in rounds. It is independent of the Transport, so
// ranks can talk while they have started different numbers of buckets. Not thread safe.
class ControlChannel {
 public:
  virtual ~ControlChannel() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The longest message that `post` takes.
  virtual size_t capacity() const = 0;

  // Opens a round without waiting. The previous round must have been collected, and all ranks'
  // messages must be equally long.
  virtual void post(std::string_view message) = 0;
  // Whether `collect` would return at once.
  virtual bool poll() = 0;
  // All ranks' messages, end to end in rank order.
  virtual std::string collect(Waiter& waiter) = 0;
};

// Every rank's message, whatever their lengths, in as many rounds as it takes.
std::vector<std::string> gather_bytes(ControlChannel& control, const std::string& mine,
                                      Waiter& waiter);

template <typename T>
std::vector<T> gather(ControlChannel& control, const T& mine, Waiter& waiter) {
  std::vector<T> all;
  for (const std::string& bytes : gather_bytes(control, encode(mine), waiter)) {
    all.push_back(decode<T>(bytes));
  }
  return all;
}

// Splits what `collect` returned into fixed-size records.
template <typename T>
std::vector<T> records_in(const std::string& bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> records(bytes.size() / sizeof(T));
  std::memcpy(static_cast<void*>(records.data()), bytes.data(), bytes.size());
  return records;
}

}  // namespace instep
