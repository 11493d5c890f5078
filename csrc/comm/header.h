// Every exchange opens with a round of headers, from which all ranks draw the same conclusions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/text.h"
#include "transport/weights.h"

namespace instep {

enum class OpKind : uint8_t {
  kShadow,       // takes part in whatever the others do: a rank that has joined, or skips a batch
  kShareState,   // copy one rank's parameters and buffers to all
  kBuffers,      // copy one rank's buffers before a forward
  kBegin,        // a backward has begun
  kEnd,          // it has ended
  kNonFinite,    // names a non-finite gradient, once all gradients have been read
  kSecondOrder,  // average the derivatives of averaged gradients
  kVerify,       // compare all parameters' values
  kAnnounce,     // under join(): a forward is coming
  kNoBackward,   // under join(): that forward gets no backward
};

// Why buckets wait for the end of backward. Of several reasons, the last here is the one reported.
enum class Hold : uint8_t {
  kNone,
  kFirstStep,    // nothing is known yet about the collectives that backward issues
  kUnequal,      // ranks began the step having issued different numbers of collectives
  kReentrant,    // a hook sees a bucket only once, and a gradient may arrive twice
  kInForward,    // the forward issued a collective, so backward probably will
  kInBackward,   // a backward has issued one
  kTentative,    // the ranks have yet to find out whether this backward synchronises
  kSecondOrder,  // the mean is differentiated, or will be
  kBackend,      // waiting for it may block the host
};

// A gradient that was not finite.
struct NonFinite {
  uint64_t step;
  size_t param;

  int64_t tag() const { return static_cast<int64_t>((step << 32) | param); }
  static NonFinite from(int64_t tag) {
    return {static_cast<uint64_t>(tag) >> 32, static_cast<uint32_t>(tag)};
  }
};

struct Header {
  enum Flag : uint16_t {
    kWeighted = 1,        // `weight` was set by the user
    kFailed = 2,          // kEnd: backward raised
    kAllRead = 4,         // kEnd: all started buckets have been read, so `non_finite` is final
    kCandidate = 8,       // kShareState: this rank's state may be the one
    kJoined = 16,         // kShadow: out of data
    kUnchecked = 32,      // kEnd: `checksum` means nothing
    kInterleaved = 64,    // kEnd: the user issued a collective during this backward
    kWhole = 128,         // kBegin: this rank needs whole gradients, even of sharded parameters
    kInContext = 256,     // kBegin: the backward is torch.distributed.autograd's
    kConstructing = 512,  // kShareState: ranks must also agree on what is frozen
    kEvaluated = 1024,    // kBuffers: a forward under no_grad has taken the root's already
    kTentative = 2048,    // kBegin: see has_withdrawals
    kStrict = 4096,       // kEnd: drift is an error, if all ranks say so
    kPredicted = 8192,    // kBegin: `detail` is the sequence that it expects; kEnd: that came true
    kViews = 16384,       // kBegin: this rank's gradients are views of flat buckets
    kSent = 32768,        // kBuffers: see PendingBuffers::are_current
  };

  OpKind kind = OpKind::kShadow;
  Hold hold = Hold::kNone;  // kBegin: of buckets on a shared backend
  uint16_t flags = 0;
  uint32_t started = 0;      // kEnd: buckets started
  uint64_t model = 0;        // digest of the parameters, settings, plan and SharedState
  uint32_t buffers = 0;      // digest of the buffers, where they are to be copied
  uint32_t collectives = 0;  // the user's so far, on the backends that carry our tensors too
  uint64_t detail = 0;       // kEnd: digest of the gradients' states; otherwise up to the kind
  uint64_t checksum = 0;     // kEnd: of a window of the parameters' values
  double weight = 1;         // kBegin, kShadow; kEnd: the seconds waited in the step before
  int64_t non_finite = -1;   // kEnd, kNonFinite: the tag of the first gradient that was not finite

  bool has(Flag flag) const { return (flags & flag) != 0; }
};
static_assert(sizeof(Header) == 56, "with ShmControl's round number, one cache line");

using Headers = std::vector<Header>;  // by rank

template <typename Field>
bool all_equal(const Headers& headers, Field Header::* field) {
  return std::ranges::count(headers, headers.front().*field, field) == std::ssize(headers);
}

Ranks ranks_with(const Headers& headers, Header::Flag flag);

// The first rank whose kind is not kShadow, or rank 0 if there is none.
int leader_of(const Headers& headers);

inline bool have_all_joined(const Headers& headers) {
  return std::ranges::all_of(headers, [](const Header& h) { return h.has(Header::kJoined); });
}

// Whether the exchange copies one rank's buffers to the others.
bool copies_buffers(const Headers& headers);

// Whether all ranks mean the same exchange. If all shadow, that is a step without gradients.
bool have_one_kind(const Headers& headers);

// A backward under no_sync() that a dropped forward has armed begins its step tentatively. Unless
// all ranks do, those withdraw and stay local, and the others post their headers again.
bool has_withdrawals(const Headers& headers);

// Says what each rank was about to do.
std::string describe_kinds(const Headers& headers, uint64_t steps);

// From the headers that open a step.
Weights weights_of(const Headers& headers);

}  // namespace instep
