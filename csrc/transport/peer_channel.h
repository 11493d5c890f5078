#pragma once

#include <optional>
#include <string>

namespace instep {

// Carries messages from one rank to another, whatever the two are busy with. Messages from one
// sender arrive in order. Thread safe, with a single receiving thread.
class PeerChannel {
 public:
  static constexpr size_t kCapacity = 16384;

  virtual ~PeerChannel() = default;

  // Never waits. Returns false if the connection to `rank` is known to have closed.
  virtual bool send(int rank, const std::string& message) = 0;
  // Blocks for the next message. Returns nothing once closed.
  virtual std::optional<std::string> receive() = 0;
  virtual void close() = 0;
};

}  // namespace instep
