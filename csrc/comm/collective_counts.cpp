#include "comm/collective_counts.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "autograd/engine.h"
#include "transport/c10d/group.h"

namespace instep {
namespace {

constexpr std::string_view kOperatorPrefix = "c10d::";

// Index 0 counts collectives on accelerator tensors, and index 1 those on CPU tensors.
thread_local std::array<uint64_t, 2> issued_by_thread{};
std::array<std::atomic<uint64_t>, 2> issued_in_backward{};

struct Counters {
  std::mutex mutex;
  std::vector<GroupCounter*> list;
};

// Never destroyed: other threads may issue collectives while the process ends.
Counters& counters() {
  static auto* const counters = new Counters;
  return *counters;
}

uint64_t total_of(const auto& counts, DeviceKinds kinds) {
  return (kinds.accelerator ? uint64_t{counts[0]} : 0) + (kinds.cpu ? uint64_t{counts[1]} : 0);
}

void count_and_continue(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const bool is_cpu = keys.highestBackendKey() == c10::BackendComponent::CPUBit;
  if (keys.highestBackendKey() != c10::BackendComponent::MetaBit) {
    ++issued_by_thread[is_cpu ? 1 : 0];
    if (task::id() != task::kNone) ++issued_in_backward[is_cpu ? 1 : 0];
    const c10::IValue& group = torch::jit::peek(
        *stack, schema.argumentIndexWithName("process_group").value(), schema.arguments().size());
    GroupCounter::count(group.toObjectRef().getSlot(0).toCapsule().get(), is_cpu, schema.name());
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

bool is_collective(const c10::OperatorName& name) {
  if (!name.name.starts_with(kOperatorPrefix) || name.name.find("send") != std::string::npos ||
      name.name.find("recv") != std::string::npos) {
    return false;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  return op && op->schema().argumentIndexWithName("process_group").has_value();
}

// Every call passes through BackendSelect just before its backend, and c10d leaves that key free.
torch::Library* watch_dispatcher() {
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                     __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!is_collective(name)) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&count_and_continue>());
  }
  return library;
}

}  // namespace

void start_counting_collectives() {
  [[maybe_unused]] static const torch::Library* const registration = watch_dispatcher();
}

uint64_t collectives_of_thread(DeviceKinds kinds) {
  return total_of(issued_by_thread, kinds);
}

uint64_t collectives_in_backward(DeviceKinds kinds) {
  return total_of(issued_in_backward, kinds);
}

GroupCounter::GroupCounter(const void* group, std::shared_ptr<std::atomic<uint64_t>> users)
    : group_(group), users_(std::move(users)) {
  const std::scoped_lock lock(counters().mutex);
  counters().list.push_back(this);
}

GroupCounter::~GroupCounter() {
  const std::scoped_lock lock(counters().mutex);
  std::erase(counters().list, this);
}

void GroupCounter::set_kinds(DeviceKinds kinds) {
  if (kinds.any()) start_counting_collectives();
  const std::scoped_lock lock(counters().mutex);
  kinds_ = kinds;
}

std::string GroupCounter::latest() const {
  const std::scoped_lock lock(counters().mutex);
  if (latest_ == nullptr) return {};
  const size_t first = latest_->find_first_not_of('_', kOperatorPrefix.size());
  return latest_->substr(first, latest_->find_last_not_of('_') + 1 - first);
}

void GroupCounter::count(const void* group, bool is_cpu, const std::string& name) {
  const std::scoped_lock lock(counters().mutex);
  for (GroupCounter* counter : counters().list) {
    const bool is_watched = is_cpu ? counter->kinds_.cpu : counter->kinds_.accelerator;
    if (counter->group_ != group || !is_watched) continue;
    ++counter->all_;
    if (OwnCollective::is_being_issued()) continue;
    ++*counter->users_;
    counter->latest_ = &name;
  }
}

}  // namespace instep
