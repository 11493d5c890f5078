// What a waiting rank can find out about the others.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"

namespace instep {

// Wrappers of one process group are numbered in the order they connect.
using WrapperId = uint32_t;

// A rank's process, as it introduced itself at set-up.
struct Member {
  std::string host;
  int64_t pid = 0;
  uint64_t started = 0;   // tells it from a later process with the same pid
  bool is_local = false;  // this process can see it in /proc
};

enum class Place : uint8_t { kOutside, kForward, kBackward, kExchange };

// Where one rank stands with one wrapper.
struct Standing {
  WrapperId wrapper = 0;
  Place place = Place::kOutside;
  uint64_t steps = 0;    // finished
  uint64_t rounds = 0;   // mailbox rounds posted
  uint64_t awaited = 0;  // the latest round in which it has had to wait
  uint64_t thread = 0;   // that last called the wrapper
  // The user's, on the backends that carry the wrapper's tensors too.
  uint64_t collectives = 0;
};

// How many of torch's own collectives a rank has issued on one process group.
struct Issued {
  std::string group;
  uint64_t count = 0;

  void fields(auto& io) { io(group, count); }
};

// What only the interpreter knows about a rank.
struct Whereabouts {
  bool group_destroyed = false;
  std::string stack;
  std::string collective;        // of torch's, that the training thread is blocked in, if any
  std::string collective_group;  // and the group it was called on
  std::vector<Issued> issued;

  void fields(auto& io) { io(group_destroyed, stack, collective, collective_group, issued); }
};

struct Report {
  std::vector<Standing> standings;
  Whereabouts whereabouts;

  // A wrapper that the rank has not connected yet stands at zero.
  Standing with(WrapperId wrapper) const {
    for (const Standing& standing : standings) {
      if (standing.wrapper == wrapper) return standing;
    }
    return {.wrapper = wrapper};
  }
  void fields(auto& io) { io(standings, whereabouts); }
};

// A rank's last word, to one wrapper or to all.
struct Farewell {
  std::string how;  // completes "rank 1 finished 2 steps, then ..."
  bool crashed = false;
  Report report;

  void fields(auto& io) { io(how, crashed, report); }
};

struct Witness {
  Member member;
  bool is_gone = false;     // its process ended, or its connection closed
  bool is_stopped = false;  // by a signal or a debugger
  bool is_silent = true;    // it has not answered lately
  std::shared_ptr<const Farewell> farewell;
  // Its last two answers during this wait.
  std::shared_ptr<const Report> latest;
  std::shared_ptr<const Report> previous;
};

struct Evidence {
  int rank = 0;
  WrapperId wrapper = 0;  // that this rank is waiting in
  Report mine;
  std::vector<Witness> witnesses;  // by rank; this rank's own entry says nothing
  // The collective that this rank is in, if it waits for the backend and not for a wrapper. Steps
  // are then collectives.
  std::string call;

  const char* unit() const { return call.empty() ? "step" : "collective"; }
};

// Why a wait must end.
struct Verdict {
  bool is_loss = false;  // a PeerLostError, or else a DesyncError
  std::string cause;
  std::string message;
  Ranks ranks;  // at fault
  // Other wrappers in which ranks wait for the same reason. Only the rank that judged knows them.
  std::vector<WrapperId> also_ends;

  void fields(auto& io) { io(is_loss, cause, message, ranks); }
};

}  // namespace instep
