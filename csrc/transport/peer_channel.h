#pragma once

#include <optional>
#include <string>

namespace instep {

// Carries letters from one rank to another, whatever the two are busy with. Letters from one sender
// arrive in order. Thread safe, with a single receiving thread.
class Courier {
 public:
  static constexpr size_t kCapacity = 16384;

  virtual ~Courier() = default;

  // Never waits. Returns false if the connection to `rank` has closed.
  virtual bool send(int rank, const std::string& letter) = 0;
  // Blocks for the next letter. Returns nothing once closed.
  virtual std::optional<std::string> receive() = 0;
  // Whether `rank` is known to have received all that was sent to it. Only a letter from that rank
  // brings the news.
  virtual bool has_delivered(int rank) = 0;
  virtual void close() = 0;
};

}  // namespace instep
