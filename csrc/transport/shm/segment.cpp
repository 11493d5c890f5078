#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "base/text.h"

namespace instep {
namespace {

[[noreturn]] void fail(const std::string& action, int code = errno) {
  throw Error(cat("cannot ", action, ": ", std::generic_category().message(code)));
}

constexpr std::string_view kLabelPrefix = "instep-";

// On another host the same path is some other file. The random label, which the link shows, tells
// them apart. The whole label must match, or a short one would open any memfd of this user's.
void require_label(const std::string& path, const std::string& label) {
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  if (error) fail(cat("reach shared memory at ", path), error.value());
  if (!label.starts_with(kLabelPrefix) || target.substr(0, target.find(' ')) != "/memfd:" + label) {
    throw Error(cat(path, " is not the shared memory that was offered"));
  }
}

}  // namespace

std::shared_ptr<Segment> Segment::create(size_t bytes) {
  std::random_device random;
  const std::string label = cat(kLabelPrefix, std::hex, random(), random(), random(), random());
  const int file = memfd_create(label.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0) fail("create shared memory");
  std::shared_ptr<Segment> segment(new Segment(file, bytes));
  if (const int code = posix_fallocate(file, 0, static_cast<off_t>(bytes)); code != 0) {
    fail(cat("reserve ", bytes, " bytes of shared memory"), code);
  }
  // Shrinking it would be a SIGBUS in every rank. A kernel that cannot seal loses only this guard.
  fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK);
  segment->map();
  segment->handle_ = cat("/proc/", getpid(), "/fd/", file, " ", label);
  return segment;
}

std::shared_ptr<Segment> Segment::attach(const std::string& handle, size_t bytes) {
  const size_t space = handle.find(' ');
  const std::string path = handle.substr(0, space);
  const std::string label = handle.substr(space + 1);
  require_label(path, label);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) fail(cat("open shared memory at ", path));
  std::shared_ptr<Segment> segment(new Segment(file, bytes));
  require_label(cat("/proc/self/fd/", file), label);  // the path may have changed before the open
  if (struct stat status{}; fstat(file, &status) != 0 || std::cmp_less(status.st_size, bytes)) {
    throw Error(cat("found less than ", bytes, " bytes of shared memory at ", path));
  }
  segment->map();
  return segment;
}

void Segment::map() {
  void* address = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (address == MAP_FAILED) fail(cat("map ", bytes_, " bytes of shared memory"));
  data_ = static_cast<std::byte*>(address);
  madvise(address, bytes_, MADV_DONTFORK);
}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, bytes_);
  close(file_);
}

}  // namespace instep
