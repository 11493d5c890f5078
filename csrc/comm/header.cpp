#include "comm/header.h"

#include <algorithm>

namespace instep {
namespace {

bool can_be_shadowed(OpKind kind) {
  return kind == OpKind::kShadow || kind == OpKind::kBuffers || kind == OpKind::kBegin ||
         kind == OpKind::kAnnounce || kind == OpKind::kNoBackward;
}

std::string describe(const Header& header) {
  switch (header.kind) {
    case OpKind::kShadow:
      return header.has(Header::kJoined) ? "out of data, in join()" : "in skip_backward()";
    case OpKind::kShareState:
      return "copying one rank's model (in the constructor, or at the end of join())";
    case OpKind::kBuffers:
      return "syncing buffers before a forward";
    case OpKind::kBegin:
    case OpKind::kEnd:
    case OpKind::kNonFinite:
      return "averaging gradients in a backward";
    case OpKind::kSecondOrder:
      return cat("differentiating the averaged gradients of step ", header.detail + 1);
    case OpKind::kVerify:
      return "in verify()";
    case OpKind::kAnnounce:
      return "starting a forward under join()";
    case OpKind::kNoBackward:
      return "going on without a backward under join()";
  }
  __builtin_unreachable();
}

}  // namespace

Ranks ranks_with(const Headers& headers, Header::Flag flag) {
  Ranks ranks;
  for (int rank = 0; rank < std::ssize(headers); ++rank) {
    if (headers[rank].has(flag)) ranks.push_back(rank);
  }
  return ranks;
}

int leader_of(const Headers& headers) {
  const auto leader =
      std::ranges::find_if(headers, [](const Header& h) { return h.kind != OpKind::kShadow; });
  return leader == headers.end() ? 0 : static_cast<int>(leader - headers.begin());
}

// torch broadcasts once after a step, at the next forward of any kind.
bool copies_buffers(const Headers& headers) {
  return std::ranges::any_of(headers, [](const Header& header) {
    return header.kind == OpKind::kShareState ||
           (header.kind == OpKind::kBuffers && !header.has(Header::kEvaluated));
  });
}

bool have_one_kind(const Headers& headers) {
  const Header& leader = headers[leader_of(headers)];
  return std::ranges::all_of(headers, [&](const Header& header) {
    if (header.kind == OpKind::kShadow) return can_be_shadowed(leader.kind);
    return header.kind == leader.kind &&
           (header.kind != OpKind::kSecondOrder || header.detail == leader.detail);
  });
}

bool has_withdrawals(const Headers& headers) {
  const auto is_tentative = [](const Header& header) { return header.has(Header::kTentative); };
  return std::ranges::any_of(headers, is_tentative) && !std::ranges::all_of(headers, is_tentative);
}

std::string describe_kinds(const Headers& headers, uint64_t steps) {
  std::vector<std::string> doing;
  doing.reserve(headers.size());
  for (const Header& header : headers) doing.push_back(describe(header));
  return cat(
      "ranks are in different exchanges after ", count_of(steps, "step"), ".\n",
      format_by_rank(group_ranks(doing), "  "),
      "Every rank must run the same forwards and backwards on the wrapper, in the same\n"
      "order. To evaluate on one rank, use torch.no_grad(). To drop a bad batch on one rank,\n"
      "call ddp.skip_backward(). If ranks have unequal amounts of data, use ddp.join().");
}

Weights weights_of(const Headers& headers) {
  const bool is_weighted =
      std::ranges::any_of(headers, [](const Header& h) { return h.has(Header::kWeighted); });
  const bool has_gradients = headers[leader_of(headers)].kind != OpKind::kShadow;
  std::vector<double> weights;
  weights.reserve(headers.size());
  for (const Header& header : headers) {
    // A joined rank may count as one empty batch, but not beside weights in other units.
    const bool is_void = !has_gradients || (is_weighted && header.has(Header::kJoined));
    weights.push_back(is_void ? 0 : header.weight);
  }
  return Weights::normalized(std::move(weights));
}

}  // namespace instep
