#include "memory/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <thread>

#include "memory/block_cache.h"

namespace instep {
namespace {

constexpr size_t kSmallestBlock = size_t{128} << 10;  // from which glibc maps a block anew
constexpr uintptr_t kSmallestPage = 4096;
constexpr auto kLookEvery = std::chrono::milliseconds(20);
constexpr int kLooksUntilIdle = 250;

// In bytes, without the pages of files.
size_t own_resident_memory() {
  char text[128] = {};
  if (const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC); file >= 0) {
    std::ignore = read(file, text, sizeof text - 1);
    close(file);
  }
  size_t mapped = 0;
  size_t resident = 0;
  size_t shared = 0;
  std::istringstream(text) >> mapped >> resident >> shared;
  return (resident - shared) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

class CachingAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors outlive static objects.
  static CachingAllocator& get() {
    static auto* const allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = nullptr;
    if (bytes >= kSmallestBlock) {
      const std::scoped_lock lock(mutex_);
      block = cache_.allocate(bytes);
    }
    if (block == nullptr) return default_->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  size_t kept_bytes() {
    const std::scoped_lock lock(mutex_);
    return cache_.free_bytes();
  }

 private:
  CachingAllocator() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().cache_.start_afresh(own_resident_memory());
                     get().is_watching_ = false;
                     get().mutex_.unlock();
                   });
  }

  // oneDNN also frees through this what `allocate` left to torch.
  static void release(void* block) {
    const bool may_be_ours = reinterpret_cast<uintptr_t>(block) % kSmallestPage == 0;
    if (!may_be_ours || !get().keep(block)) get().default_->raw_deallocate(block);
  }

  bool keep(void* block) {
    const std::scoped_lock lock(mutex_);
    if (!cache_.deallocate(block)) return false;
    c10::profiledCPUMemoryReporter().Delete(block);
    if (!is_watching_) start_watching();
    return true;
  }

  // The thread gets no signals, which would interrupt none of the program's waits there.
  void start_watching() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this] { watch(); }).detach();
      is_watching_ = true;
    } catch (const std::system_error&) {
      cache_.release_all();
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  // The process may turn to NumPy or to a pickle, and ask for no tensor meanwhile.
  void watch() {
    for (int looks = 1;; ++looks) {
      std::this_thread::sleep_for(kLookEvery);
      const std::scoped_lock lock(mutex_);
      cache_.note_resident(own_resident_memory());
      if (looks % kLooksUntilIdle != 0) continue;
      cache_.release_idle();
      if (cache_.free_bytes() > 0) continue;
      is_watching_ = false;
      return;
    }
  }

  c10::Allocator* const default_ = c10::GetDefaultCPUAllocator();
  std::mutex mutex_;  // guards all below
  BlockCache cache_;
  bool is_watching_ = false;
};

}  // namespace

void keep_freed_memory() {
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
  c10::SetCPUAllocator(&CachingAllocator::get());
}

size_t kept_bytes() {
  return CachingAllocator::get().kept_bytes();
}

}  // namespace instep
