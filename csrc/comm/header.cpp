#include "comm/header.h"

#include <algorithm>

namespace instep {
namespace {

bool can_be_followed(Purpose purpose) {
  return purpose == Purpose::kFollow || purpose == Purpose::kBuffers ||
         purpose == Purpose::kBegin || purpose == Purpose::kAnnounce || purpose == Purpose::kRest;
}

std::string describe(const Header& header) {
  switch (header.purpose) {
    case Purpose::kFollow:
      return header.has(Header::kJoined) ? "out of data, in join()" : "in skip_backward()";
    case Purpose::kShareState:
      return "copying one rank's model (in the constructor, or at the end of join())";
    case Purpose::kBuffers:
      return "syncing buffers before a forward";
    case Purpose::kBegin:
    case Purpose::kEnd:
    case Purpose::kRead:
      return "averaging gradients in a backward";
    case Purpose::kSecondOrder:
      return cat("differentiating the averaged gradients of step ", header.detail + 1);
    case Purpose::kAudit:
      return "in verify()";
    case Purpose::kAnnounce:
      return "starting a forward under join()";
    case Purpose::kRest:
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
      std::ranges::find_if(headers, [](const Header& h) { return h.purpose != Purpose::kFollow; });
  return leader == headers.end() ? 0 : static_cast<int>(leader - headers.begin());
}

bool have_one_purpose(const Headers& headers) {
  const Header& leader = headers[leader_of(headers)];
  return std::ranges::all_of(headers, [&](const Header& header) {
    if (header.purpose == Purpose::kFollow) return can_be_followed(leader.purpose);
    return header.purpose == leader.purpose &&
           (header.purpose != Purpose::kSecondOrder || header.detail == leader.detail);
  });
}

bool has_withdrawals(const Headers& headers) {
  const auto is_tentative = [](const Header& header) { return header.has(Header::kTentative); };
  return std::ranges::any_of(headers, is_tentative) && !std::ranges::all_of(headers, is_tentative);
}

std::string describe_purposes(const Headers& headers, uint64_t steps) {
  std::vector<std::string> doing;
  doing.reserve(headers.size());
  for (const Header& header : headers) doing.push_back(describe(header));
  return cat(
      "ranks are in different exchanges after ", count_of(steps, "step"), ".\n",
      tabulate(factions_of(doing), "  "),
      "Every rank must run the same forwards and backwards on the wrapper, in the same\n"
      "order. To evaluate on one rank, use torch.no_grad(). To drop a bad batch on one rank,\n"
      "call ddp.skip_backward(). If ranks have unequal amounts of data, use ddp.join().");
}

Shares shares_of(const Headers& headers) {
  const bool is_weighted =
      std::ranges::any_of(headers, [](const Header& h) { return h.has(Header::kWeighted); });
  const bool has_gradients = headers[leader_of(headers)].purpose != Purpose::kFollow;
  std::vector<double> weights;
  weights.reserve(headers.size());
  for (const Header& header : headers) {
    // A joined rank may count as one empty batch, but not beside weights in other units.
    const bool is_void = !has_gradients || (is_weighted && header.has(Header::kJoined));
    weights.push_back(is_void ? 0 : header.weight);
  }
  return Shares::from_weights(std::move(weights));
}

}  // namespace instep
