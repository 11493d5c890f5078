// What a waiting rank can find out about the others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"

namespace instep {

// Wrappers of one process group are numbered in the order they connect.
using WrapperId = uint32_t;
inline constexpr WrapperId kEveryWrapper = std::numeric_limits<WrapperId>::max();

// A rank's process, as it introduced itself at set-up.
struct ProcessInfo {
  std::string host;
  int64_t pid = 0;
  uint64_t started = 0;   // tells it from a later process with the same pid
  bool is_local = false;  // this process can see it in /proc
};

enum class Activity : uint8_t { kOutside, kForward, kBackward, kExchange };

// Who holds a communicator. A loop is a Run, or its counterpart in a framework.
enum class Holder : uint8_t { kWrapper, kOptimizer, kBackend, kLoop };

// The buckets of the open step that a rank has started on a backend that the user's code shares.
struct SharedBuckets {
  uint32_t count = 0;
  uint32_t latest_after = 0;  // how many of the user's collectives came before the latest
  uint64_t order = 0;         // a digest of that number for each

  bool operator==(const SharedBuckets&) const = default;
};

// How far one rank has come with one wrapper.
struct Progress {
  WrapperId wrapper = 0;
  Activity activity = Activity::kOutside;
  Holder holder = Holder::kWrapper;
  uint64_t steps = 0;    // finished
  uint64_t rounds = 0;   // control rounds posted
  uint64_t awaited = 0;  // the latest round in which it has had to wait
  uint64_t thread = 0;   // that last called the wrapper
  // The user's collectives on the backends that carry the wrapper's tensors too.
  uint64_t collectives = 0;
  SharedBuckets buckets = {};
};

// How many of torch's own collectives a rank has issued on one process group.
struct Issued {
  std::string group;
  uint64_t count = 0;
  uint64_t on_cpu = 0;  // of those

  void fields(auto& io) { io(group, count, on_cpu); }
};

// What only the interpreter knows about a rank.
struct StackInfo {
  bool group_destroyed = false;
  std::string stack;
  std::string collective;        // of torch's, that the training thread is blocked in, if any
  std::string collective_group;  // and the group it was called on
  std::vector<Issued> issued;
  // Another thread is busy, and may yet make the call that the training thread has not.
  bool has_other_threads = false;

  void fields(auto& io) {
    io(group_destroyed, stack, collective, collective_group, issued, has_other_threads);
  }
};

struct Report {
  std::vector<Progress> by_wrapper;
  StackInfo stack_info;

  // A wrapper that the rank has not connected yet stands at zero.
  Progress with(WrapperId wrapper) const {
    for (const Progress& progress : by_wrapper) {
      if (progress.wrapper == wrapper) return progress;
    }
    return {.wrapper = wrapper};
  }
  void fields(auto& io) { io(by_wrapper, stack_info); }
};

// What a rank sends when it is done with one wrapper, or with all.
struct ExitNotice {
  std::string how;  // completes "rank 1 finished 2 steps, then ..."
  bool crashed = false;
  Report report;

  void fields(auto& io) { io(how, crashed, report); }
};

struct PeerStatus {
  ProcessInfo process;
  bool is_linked = true;    // if not, nothing is known of it: see PeerMonitor
  bool is_gone = false;     // its process ended, or its connection closed
  bool is_stopped = false;  // by a signal or a debugger
  bool is_silent = true;    // it has not answered lately
  std::shared_ptr<const ExitNotice> exit_notice;
  // Its last two answers during this wait.
  std::shared_ptr<const Report> latest;
  std::shared_ptr<const Report> previous;
};

struct GroupStatus {
  int rank = 0;
  WrapperId wrapper = 0;  // that this rank is waiting in
  Report mine;
  std::vector<PeerStatus> peers;  // by rank; this rank's own entry says nothing
  // The collective that this rank is in, if it waits for the backend and not for a wrapper. Steps
  // are then collectives.
  std::string call;

  bool knows_all_ranks() const {
    return std::ranges::count(peers, false, &PeerStatus::is_linked) <= 1;  // this rank's own
  }
  const char* unit() const { return call.empty() ? "step" : "collective"; }
};

// Why a wait must end.
struct Diagnosis {
  bool is_loss = false;  // a PeerLostError, or else a DesyncError
  std::string cause;
  std::string message;
  Ranks ranks;  // at fault
  // Other wrappers that are part of the same deadlock. Only the diagnosing rank knows them.
  std::vector<WrapperId> also_ends;

  void fields(auto& io) { io(is_loss, cause, message, ranks); }
};

}  // namespace instep
