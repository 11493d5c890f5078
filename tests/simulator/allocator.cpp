#include "allocator.h"

#include <ATen/ops/from_blob.h>

#include <cstring>
#include <set>

#include "device.h"
#include "findings.h"
#include "timeline.h"

namespace sim {
namespace {

constexpr StreamId kPinned = -1;

struct Access {
  StreamId stream;
  uint32_t tick;
  bool writes;
  size_t first;  // byte
  size_t end;
  std::string name;

  bool precedes(const Clock& clock) const {
    return tick <= clock[stream] || host_has_seen(stream, tick);
  }
  std::string describe() const {
    return c10::str(writes ? "a write by " : "a read by ", name, " on ", name_of(stream));
  }
};

struct Block {
  std::shared_ptr<void> bytes;
  size_t size;
  StreamId home;
  std::vector<Access> accesses;
  std::set<StreamId> recorded;
};

struct Memory {
  std::mutex mutex;  // guards all below, and every block's lists
  std::set<const void*> pinned;
  std::map<const void*, Block*> blocks;  // of the devices
  // Other streams' accesses to blocks that this one is free to hand out again.
  std::map<StreamId, std::vector<Access>> dangling;
  int64_t allocated = 0;
  int64_t peak = 0;
};

Memory& memory() {
  static auto* const memory = new Memory;
  return *memory;
}

void free_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::scoped_lock lock(memory().mutex);
  if (block->home == kPinned) {
    memory().pinned.erase(block->bytes.get());
    return;
  }
  memory().blocks.erase(block->bytes.get());
  memory().allocated -= block->size;
  block->recorded.insert(block->home);
  for (const StreamId stream : block->recorded) {
    const Clock clock = record(stream).clock;
    std::erase_if(block->accesses, [&](const Access& access) { return access.precedes(clock); });
  }
  std::ranges::move(block->accesses, std::back_inserter(memory().dangling[block->home]));
}

Block* block_of(const c10::DataPtr& data) {
  return data.cast_context<Block>(free_block);
}

void hand_out(Block& block) {
  const std::scoped_lock lock(memory().mutex);
  if (block.home == kPinned) {
    memory().pinned.insert(block.bytes.get());
    return;
  }
  memory().blocks.emplace(block.bytes.get(), &block);
  memory().peak = std::max(memory().peak, memory().allocated += block.size);
  const Clock clock = record(block.home).clock;
  for (const Access& access : std::exchange(memory().dangling[block.home], {})) {
    if (access.precedes(clock)) continue;
    report(c10::str("reuse: memory of ", name_of(block.home),
                    " was freed without record_stream during ", access.describe()));
  }
  block.accesses.push_back(
      {block.home, clock[block.home], true, 0, block.size, "the memory's last owner"});
}

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(bool pins) : pins_(pins) {}

  c10::DataPtr allocate(size_t size) override {
    const c10::Device device = pins_ ? c10::Device(c10::kCPU) : current_device();
    if (size == 0) return {nullptr, device};
    if (!pins_) make_context(device);
    void* bytes = std::aligned_alloc(64, (size + 63) / 64 * 64);
    if (!is_left_out(size)) std::memset(bytes, 0xff, size);
    auto* block = new Block{{bytes, std::free}, size, pins_ ? kPinned : current_stream(device)};
    hand_out(*block);
    return {bytes, block, free_block, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  const bool pins_;
};

void check(Block& block, const Access& mine, const Clock& clock) {
  if (mine.end > block.size) report("out of bounds: " + mine.describe());
  // Also forgets the accesses that `mine` now stands for.
  std::erase_if(block.accesses, [&](const Access& earlier) {
    if (earlier.end <= mine.first || mine.end <= earlier.first) {
      return host_has_seen(earlier.stream, earlier.tick);
    }
    if (earlier.precedes(clock)) {
      return mine.first <= earlier.first && earlier.end <= mine.end &&
             (mine.writes || !earlier.writes);
    }
    if (mine.writes || earlier.writes) {
      report(c10::str("race: ", mine.describe(), " is not after ", earlier.describe()));
    }
    return false;
  });
  block.accesses.push_back(mine);
}

Event enqueue_listed(TimelineEntry entry, std::function<void()> task) {
  // A broadcast's root writes nothing, and all ranks must decide alike.
  if (is_left_out(std::max(entry.bytes_read, entry.bytes_written))) task = [] {};
  const Event end = enqueue(entry.stream, std::move(task));
  entry.tick = end.clock[entry.stream];
  add_to_timeline(std::move(entry));
  return end;
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new Allocator(/*pins=*/false);
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* const allocator = new Allocator(/*pins=*/true);
  return allocator;
}

bool is_pinned(const void* data) {
  const std::scoped_lock lock(memory().mutex);
  return memory().pinned.contains(data);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  const Block* block = block_of(tensor.storage().data_ptr());
  TORCH_CHECK(block != nullptr || tensor.numel() == 0, "a kernel was given no memory");
  const std::shared_ptr<void> bytes = block != nullptr ? block->bytes : nullptr;
  const int64_t offset = bytes ? tensor.storage_offset() * tensor.element_size() : 0;
  at::Tensor alias = at::from_blob(
      static_cast<char*>(bytes.get()) + offset, tensor.sizes(), tensor.strides(), [bytes](void*) {},
      tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Event enqueue_checked(StreamId stream, const std::string& name, const std::vector<Use>& uses,
                      std::function<void()> task) {
  const std::scoped_lock lock(memory().mutex);
  TimelineEntry entry{stream, 0, name};
  for (const auto& [tensor, writes] : uses) {
    (writes ? entry.bytes_written : entry.bytes_read) += tensor.nbytes();
    entry.tensors += writes ? 0 : 1;
  }
  const Event end = enqueue_listed(std::move(entry), std::move(task));
  for (const auto& [tensor, writes] : uses) {
    Block* block = tensor.numel() > 0 ? block_of(tensor.storage().data_ptr()) : nullptr;
    if (block == nullptr || block->home == kPinned) continue;
    int64_t last = tensor.storage_offset();
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    const size_t width = tensor.element_size();
    const size_t first = tensor.storage_offset() * width;
    check(*block, {stream, end.clock[stream], writes, first, (last + 1) * width, name}, end.clock);
  }
  return end;
}

Event enqueue_checked(StreamId stream, const std::string& name, const std::vector<Bytes>& uses,
                      std::function<void()> task) {
  const std::scoped_lock lock(memory().mutex);
  TimelineEntry entry{stream, 0, name};
  std::vector<Block*> blocks;
  std::vector<std::shared_ptr<void>> mapped;
  for (const auto& [first, count, writes] : uses) {
    const auto next = memory().blocks.upper_bound(first);
    TORCH_CHECK(next != memory().blocks.begin(), name, " was given memory of the host");
    mapped.push_back(blocks.emplace_back(std::prev(next)->second)->bytes);
    (writes ? entry.bytes_written : entry.bytes_read) += count;
  }
  const Event end = enqueue_listed(std::move(entry), [mapped, task = std::move(task)] { task(); });
  for (size_t i = 0; i < uses.size(); ++i) {
    const size_t first =
        static_cast<const char*>(uses[i].first) - static_cast<char*>(mapped[i].get());
    const Access mine{stream, end.clock[stream],     uses[i].writes,
                      first,  first + uses[i].count, name};
    check(*blocks[i], mine, end.clock);
  }
  return end;
}

void record_stream(const c10::DataPtr& data, StreamId stream) {
  const std::scoped_lock lock(memory().mutex);
  if (Block* block = block_of(data)) block->recorded.insert(stream);
}

int64_t peak_bytes() {
  const std::scoped_lock lock(memory().mutex);
  return memory().peak;
}

void reset_peak_bytes() {
  const std::scoped_lock lock(memory().mutex);
  memory().peak = memory().allocated;
}

int64_t allocated_bytes() {
  const std::scoped_lock lock(memory().mutex);
  return memory().allocated;
}

}  // namespace sim
