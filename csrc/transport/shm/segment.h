#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace instep {

// Zeroed memory that the ranks of one host share. It has no name in any file system: peers reach it
// through the creator's /proc entry, and the kernel frees it when the last of them ends, however
// that happens. A process forked later inherits the descriptor until it execs, but not the mapping.
class Segment {
 public:
  // Reserves every page now, so that a shortage is an Error here and not a SIGBUS later.
  static std::shared_ptr<Segment> create(size_t bytes);
  // Attaching is the proof of being on the creator's host. Throws Error, saying why not.
  static std::shared_ptr<Segment> attach(const std::string& handle, size_t bytes);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  // What `attach` needs. Good for as long as the creator holds this segment.
  const std::string& handle() const { return handle_; }
  // Page aligned.
  std::byte* data() const { return data_; }

 private:
  Segment(int file, size_t bytes) : file_(file), bytes_(bytes) {}
  void map();

  const int file_;
  const size_t bytes_;
  std::byte* data_ = nullptr;
  std::string handle_;
};

}  // namespace instep
