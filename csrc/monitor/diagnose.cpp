#include "monitor/diagnose.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace instep {
namespace {

constexpr size_t kMostProcesses = 4;
constexpr size_t kMostStacks = 2;
constexpr size_t kMostStacksOfAll = 4;
constexpr const char* kAdviceOnSteps =
    "Every rank must run the same steps and collectives, in the same order. If ranks have\n"
    "unequal amounts of data, put the loop in `with ddp.join():`. To drop a bad batch on one\n"
    "rank, call ddp.skip_backward() in place of backward().";

Ranks ranks_where(const GroupStatus& status, const std::function<bool(const PeerStatus&)>& holds) {
  Ranks ranks;
  for (int rank = 0; rank < std::ssize(status.peers); ++rank) {
    const PeerStatus& peer = status.peers[rank];
    if (rank != status.rank && peer.is_linked && holds(peer)) ranks.push_back(rank);
  }
  return ranks;
}

Progress my_progress(const GroupStatus& status) {
  return status.mine.with(status.wrapper);
}

bool is_behind(const GroupStatus& status, const Report& report) {
  return report.with(status.wrapper).rounds < my_progress(status).rounds;
}

bool is_waiting_here(const GroupStatus& status, const PeerStatus& peer) {
  return !peer.is_silent && peer.latest &&
         peer.latest->with(status.wrapper).awaited >= my_progress(status).rounds;
}

// A rank that has done its whole part of this exchange may leave without harm.
bool left_too_early(const GroupStatus& status, const PeerStatus& peer) {
  if (!peer.exit_notice) return false;
  const Report& report = peer.exit_notice->report;
  return is_behind(status, report) || report.with(status.wrapper).activity >= Activity::kBackward;
}

std::string name_step(const GroupStatus& status, const Progress& progress) {
  return cat(status.unit(), " ", progress.steps + 1);
}

std::string name_my_step(const GroupStatus& status) {
  const std::string step = name_step(status, my_progress(status));
  return status.call.empty() ? step : cat(step, " (", status.call, ")");
}

const char* advice_on_counts(const GroupStatus& status) {
  if (!status.call.empty()) {
    return "Every rank of a group must call the same collectives, in the same order.";
  }
  return kAdviceOnSteps;
}

std::string waiting_in(const Progress& progress) {
  switch (progress.holder) {
    case Holder::kWrapper:
      return cat("waiting in step ", progress.steps + 1, " of wrapper ", progress.wrapper + 1);
    case Holder::kOptimizer:
      return "waiting in a call of a sharded optimizer";
    case Holder::kBackend:
      return "waiting in a collective";
    case Holder::kLoop:
      break;
  }
  return "waiting between two steps of the training loop";
}

// A line for each of the first few `ranks`: who it is, then `about` it.
std::string name_processes(const GroupStatus& status, const Ranks& ranks,
                           const std::function<std::string(const PeerStatus&)>& about) {
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostProcesses); ++i) {
    const PeerStatus& peer = status.peers[ranks[i]];
    text += cat("  rank ", ranks[i], " (host ", peer.process.host, ", pid ", peer.process.pid, ") ",
                about(peer), "\n");
  }
  if (ranks.size() > kMostProcesses) {
    text += cat("  and ", count_of(ranks.size() - kMostProcesses, "more rank"), "\n");
  }
  return text;
}

std::string show_stacks(const GroupStatus& status, const Ranks& ranks, size_t most = kMostStacks) {
  std::vector<std::string> stacks(status.peers.size());
  for (const int64_t rank : ranks) {
    const PeerStatus& peer = status.peers[rank];
    if (peer.latest) stacks[rank] = peer.latest->stack_info.stack;
  }
  const std::vector<RankGroup> groups = group_ranks(stacks);
  std::string text;
  for (size_t i = 0; i < std::min(groups.size(), most); ++i) {
    text += cat("  Python stack of ", name_ranks(groups[i].ranks), ":\n",
                indent(groups[i].value, "    "));
  }
  return text;
}

// Ranks finish steps together, so with no word from a rank, it last finished the step that we did.
std::string last_seen(const GroupStatus& status, const PeerStatus& peer) {
  const Report* report = peer.exit_notice ? &peer.exit_notice->report : peer.latest.get();
  const Progress progress = report != nullptr ? report->with(status.wrapper)
                                              : Progress{.steps = my_progress(status).steps};
  switch (progress.activity) {
    case Activity::kForward:
      return "in the forward of " + name_step(status, progress);
    case Activity::kBackward:
      return "in the backward of " + name_step(status, progress);
    case Activity::kExchange:
      return "in an exchange of " + name_step(status, progress);
    case Activity::kOutside:
      break;
  }
  return progress.steps == 0 ? cat("before ", status.unit(), " 1")
                             : cat("after ", status.unit(), " ", progress.steps);
}

// A table of what `ranks` are doing, beside this rank and all who are known to wait with it.
std::string two_sides(const GroupStatus& status, const Ranks& ranks, const std::string& ours,
                      const std::function<std::string(const PeerStatus&)>& theirs) {
  std::vector<std::string> doing(status.peers.size());
  for (size_t rank = 0; rank < doing.size(); ++rank) {
    if (is_waiting_here(status, status.peers[rank])) doing[rank] = ours;
  }
  doing[status.rank] = ours;
  for (const int64_t rank : ranks) doing[rank] = theirs(status.peers[rank]);
  return format_by_rank(group_ranks(doing), "  ");
}

Diagnosis lost(const GroupStatus& status, const Ranks& ranks) {
  const std::string who = name_processes(status, ranks, [&](const PeerStatus& peer) {
    const std::string how = peer.exit_notice        ? peer.exit_notice->how
                            : peer.process.is_local ? "its process ended"
                                                    : "closed its connection";
    return cat("was last seen ", last_seen(status, peer), ", then ", how);
  });
  return {true, "lost",
          cat("lost ", name_ranks(ranks), " in ", name_my_step(status), ".\n", who,
              "The cause is in that rank's own output or, if there is none, in its host's kernel\n"
              "log (the out-of-memory killer leaves no other trace)."),
          ranks};
}

Diagnosis left(const GroupStatus& status, const Ranks& ranks) {
  const Progress mine = my_progress(status);
  std::vector<std::string> fates(status.peers.size());
  fates[status.rank] = cat("finished ", count_of(mine.steps, status.unit()), ", and went on to ",
                           name_my_step(status));
  for (const int64_t rank : ranks_where(status, &PeerStatus::is_linked)) {
    fates[rank] = fates[status.rank];
  }
  for (const int64_t rank : ranks) {
    const ExitNotice& exit_notice = *status.peers[rank].exit_notice;
    fates[rank] =
        cat("finished ", count_of(exit_notice.report.with(status.wrapper).steps, status.unit()),
            ", then ", exit_notice.how);
  }
  return {false, "left",
          cat(name_ranks(ranks), " stopped while others went on.\n",
              format_by_rank(group_ranks(fates), "  "), advice_on_counts(status)),
          ranks};
}

// The wrapper in which `peer` waits for a round that this rank's waiting thread has yet to post.
std::optional<Progress> crossing(const GroupStatus& status, const PeerStatus& peer) {
  if (!peer.latest || !is_behind(status, *peer.latest)) return std::nullopt;
  // If two threads train two wrappers, one of them may be waiting while the other is free.
  if (status.mine.stack_info.has_other_threads || peer.latest->stack_info.has_other_threads)
    return std::nullopt;
  const auto on_one_thread = [&](const Report& report, WrapperId other) {
    return report.with(other).thread == report.with(status.wrapper).thread;
  };
  for (const Progress& theirs : peer.latest->by_wrapper) {
    if (theirs.awaited > status.mine.with(theirs.wrapper).rounds &&
        on_one_thread(*peer.latest, theirs.wrapper) && on_one_thread(status.mine, theirs.wrapper)) {
      return theirs;
    }
  }
  return std::nullopt;
}

std::optional<uint64_t> issued_on(const Report& report, const std::string& group,
                                  uint64_t Issued::* which = &Issued::count) {
  const auto found = std::ranges::find(report.stack_info.issued, group, &Issued::group);
  if (found == report.stack_info.issued.end()) return std::nullopt;
  return (*found).*which;
}

// Whether the peer was twice seen at the same line, without having come to this exchange.
bool stands_still(const GroupStatus& status, const PeerStatus& peer) {
  return !peer.is_silent && peer.previous && is_behind(status, *peer.latest) &&
         peer.latest->stack_info.stack == peer.previous->stack_info.stack;
}

// NCCL returns at once, so a peer with an extra collective blocks when it next waits for its
// device.
bool has_issued_more(const GroupStatus& status, const PeerStatus& peer) {
  return stands_still(status, peer) &&
         peer.previous->with(status.wrapper).collectives > my_progress(status).collectives;
}

// Whether `first` issued a bucket at a place where `second` issued one of the user's collectives.
bool is_bucket_opposite(const Progress& first, const Progress& second) {
  if (first.buckets.count == second.buckets.count) return first.buckets != second.buckets;
  return first.buckets.count > second.buckets.count &&
         first.buckets.latest_after < static_cast<uint32_t>(second.collectives);
}

// Whether the peer is in a collective that this rank has not issued, on a group that both are in.
bool is_in_unmatched_collective(const GroupStatus& status, const PeerStatus& peer,
                                uint64_t Issued::* which = &Issued::count) {
  const StackInfo& seen = peer.latest->stack_info;
  const auto theirs = issued_on(*peer.latest, seen.collective_group, which);
  const auto ours = issued_on(status.mine, seen.collective_group, which);
  return !seen.collective.empty() && theirs && ours && *theirs > *ours;
}

bool is_blocked_on_us(const GroupStatus& status, const PeerStatus& peer) {
  if (!stands_still(status, peer) || !is_in_unmatched_collective(status, peer)) return false;
  const std::string& group = peer.latest->stack_info.collective_group;
  return issued_on(*peer.latest, group) == issued_on(*peer.previous, group);
}

// Whether the peer has issued fewer collectives on `group` than this rank.
bool lags_on(const GroupStatus& status, const PeerStatus& peer, const std::string& group) {
  const auto theirs = peer.is_silent ? std::nullopt : issued_on(*peer.latest, group);
  return theirs && theirs < issued_on(status.mine, group);
}

// Empty for a rank that is not in `group`, or not linked.
std::string describe_call(const GroupStatus& status, const PeerStatus& peer,
                          const std::string& group) {
  if (!peer.is_linked) return "";
  if (peer.exit_notice) return peer.exit_notice->how;
  if (peer.is_gone) return "has died";
  if (peer.is_stopped) return "is stopped (by a signal or a debugger)";
  if (peer.is_silent) return "does not answer (frozen, or cut off)";
  const StackInfo& seen = peer.latest->stack_info;
  const auto issued = issued_on(*peer.latest, group);
  if (!issued && issued_on(status.mine, group)) return "";
  std::string text = issued ? cat("has issued ", count_of(*issued, "collective"), ", and ") : "";
  if (seen.collective.empty()) return text + "is not in a blocking call of torch.distributed";
  return cat(text, "is in torch.distributed.", seen.collective,
             seen.collective_group == group ? "" : " on another group");
}

}  // namespace

std::optional<Diagnosis> describe_blocked_collective(GroupStatus status, Seconds waited) {
  const StackInfo& mine = status.mine.stack_info;
  const auto lagging_on = [&](const std::string& group) {
    return ranks_where(status,
                       [&](const PeerStatus& peer) { return lags_on(status, peer, group); });
  };
  std::string group = mine.collective_group;
  if (mine.collective.empty()) {
    const auto ahead = std::ranges::find_if(
        mine.issued, [&](const Issued& issued) { return !lagging_on(issued.group).empty(); });
    if (ahead == mine.issued.end()) return std::nullopt;
    group = ahead->group;
  }
  status.peers[status.rank] = {.is_silent = false, .latest = std::make_shared<Report>(status.mine)};
  std::vector<std::string> calls;
  Ranks members;
  for (int rank = 0; rank < std::ssize(status.peers); ++rank) {
    calls.push_back(describe_call(status, status.peers[rank], group));
    if (!calls.back().empty()) members.push_back(rank);
  }
  const Ranks absent = ranks_where(status, [&](const PeerStatus& peer) {
    return peer.is_silent || peer.exit_notice || lags_on(status, peer, group);
  });
  return Diagnosis{
      false, "collective",
      cat("rank ", status.rank, " has waited ", std::round(waited), " s for ",
          mine.collective.empty() ? "a collective" : "torch.distributed." + mine.collective, ".\n",
          format_by_rank(group_ranks(calls), "  "), show_stacks(status, members, kMostStacksOfAll),
          "Every rank of a group must call the same collectives, in the same order. A common "
          "cause\n"
          "is one for each validation batch, when ranks have unequal numbers of batches: add up "
          "on\n"
          "each rank, and reduce once after the loop. If a rank is only slow, the wait goes on "
          "and\n"
          "nothing is wrong. INSTEP_PATIENCE sets when this is said."),
      absent};
}

std::optional<Diagnosis> diagnose_absence(const GroupStatus& status) {
  // Report deaths first: ranks that left may only have been quicker to notice one.
  const Ranks dead = ranks_where(status, [&](const PeerStatus& peer) {
    return peer.exit_notice ? peer.exit_notice->crashed && left_too_early(status, peer)
                            : peer.is_gone;
  });
  if (!dead.empty()) return lost(status, dead);
  const Ranks away =
      ranks_where(status, [&](const PeerStatus& w) { return left_too_early(status, w); });
  if (!away.empty()) return left(status, away);
  return std::nullopt;
}

std::optional<Diagnosis> diagnose_crossed_wrappers(const GroupStatus& status) {
  const Ranks ranks =
      ranks_where(status, [&](const PeerStatus& w) { return crossing(status, w).has_value(); });
  if (ranks.empty()) return std::nullopt;
  const Progress mine = my_progress(status);
  const std::string sides = two_sides(status, ranks, waiting_in(mine), [&](const PeerStatus& peer) {
    return waiting_in(crossing(status, peer).value());
  });
  std::vector<WrapperId> theirs;
  Ranks outside_wrappers;
  for (const int64_t rank : ranks) {
    const Progress progress = crossing(status, status.peers[rank]).value();
    theirs.push_back(progress.wrapper);
    if (progress.holder != Holder::kWrapper) outside_wrappers.push_back(rank);
  }
  const bool is_in_wrapper = mine.holder == Holder::kWrapper;
  const std::string evidence = sides + show_stacks(status, ranks);
  if (is_in_wrapper && outside_wrappers.empty()) {
    return Diagnosis{
        false, "crossed",
        cat("ranks are waiting for each other in different wrappers.\n", evidence,
            "Wrappers are numbered in the order they were made. Run their forwards and\n"
            "backwards in the same order on every rank. To skip a batch on one rank, call\n"
            "ddp.skip_backward() in place of backward()."),
        ranks, theirs};
  }
  if (!is_in_wrapper && outside_wrappers.size() == ranks.size()) {
    return Diagnosis{false, "crossed",
                     cat("ranks are waiting for each other in different calls.\n", evidence,
                         "Every rank must make the same calls, in the same order."),
                     ranks, theirs};
  }
  if (!is_in_wrapper) {
    outside_wrappers =
        ranks_where(status, [&](const PeerStatus& peer) { return is_waiting_here(status, peer); });
    outside_wrappers.push_back(status.rank);
    std::ranges::sort(outside_wrappers);
  }
  return Diagnosis{false, "skipped",
                   cat(name_ranks(outside_wrappers), " skipped a step that other ranks wait in.\n",
                       evidence, kAdviceOnSteps),
                   outside_wrappers, theirs};
}

std::optional<Diagnosis> diagnose_foreign_collective(const GroupStatus& status) {
  if (status.mine.stack_info.has_other_threads) return std::nullopt;
  const Ranks ranks = ranks_where(status, [&](const PeerStatus& peer) {
    return (is_blocked_on_us(status, peer) || has_issued_more(status, peer)) &&
           !peer.latest->stack_info.has_other_threads;
  });
  if (ranks.empty()) return std::nullopt;
  const std::string ours = "waiting in " + name_my_step(status);
  const std::string sides = two_sides(status, ranks, ours, [&](const PeerStatus& peer) {
    const std::string& call = peer.latest->stack_info.collective;
    return cat(call.empty() ? "blocked behind a collective that the others have not issued,"
                            : "blocked in torch.distributed." + call,
               " ", last_seen(status, peer));
  });
  return Diagnosis{false, "deadlock",
                   cat("ranks are waiting for each other in different calls.\n", sides,
                       show_stacks(status, ranks), advice_on_counts(status)),
                   ranks};
}

std::optional<Diagnosis> diagnose_crossed_buckets(const GroupStatus& status) {
  const Progress mine = my_progress(status);
  if (mine.activity != Activity::kBackward) return std::nullopt;
  const Ranks ranks = ranks_where(status, [&](const PeerStatus& peer) {
    if (peer.is_silent) return false;
    const Progress theirs = peer.latest->with(status.wrapper);
    if (theirs.steps != mine.steps || theirs.activity < Activity::kBackward) return false;
    return is_bucket_opposite(mine, theirs) || is_bucket_opposite(theirs, mine) ||
           (mine.buckets.count > theirs.buckets.count &&
            is_in_unmatched_collective(status, peer, &Issued::on_cpu));
  });
  if (ranks.empty()) return std::nullopt;
  const auto describe = [&](const Report& report) {
    const std::string& call = report.stack_info.collective;
    return cat("has started ", count_of(report.with(status.wrapper).buckets.count, "bucket"),
               call.empty() ? "" : ", and is in torch.distributed." + call);
  };
  std::vector<std::string> doing(status.peers.size());
  doing[status.rank] = describe(status.mine) + ", and waits for its device";
  for (const int64_t rank : ranks) doing[rank] = describe(*status.peers[rank].latest);
  return Diagnosis{
      false, "order",
      cat("in the backward of ", name_my_step(status),
          ", ranks reached a collective at different points among\nthe buckets of gradients, and "
          "now wait for each other.\n",
          format_by_rank(group_ranks(doing), "  "), show_stacks(status, ranks),
          "Restart the job, and issue that collective after backward. One on the accelerator may "
          "also\nstay, if the first backward has it too and it never moves on some ranks alone."),
      ranks};
}

Diagnosis describe_delay(const GroupStatus& status, Seconds waited) {
  Ranks ranks = ranks_where(status, [&](const PeerStatus& peer) {
    return !peer.exit_notice && (peer.is_silent || is_behind(status, *peer.latest));
  });
  if (ranks.empty()) {
    ranks = ranks_where(status, [&](const PeerStatus& w) { return !is_waiting_here(status, w); });
  }
  const std::string opening =
      cat(name_my_step(status), " has waited ", std::round(waited * 10) / 10, " s for ");
  if (ranks.empty()) {
    const char* cause =
        status.knows_all_ranks()
            ? "data. Every rank has arrived and answers, so suspect the network.\n"
            : "data. The ranks that this one asked have arrived. A late rank is\n"
              "named in the output of those that asked it. If none is, suspect the network.\n";
    return {true, "slow", opening + cause, ranks};
  }
  const std::string who = name_processes(status, ranks, [&](const PeerStatus& peer) {
    const char* state = peer.is_stopped  ? "is stopped (by a signal or a debugger); last seen "
                        : peer.is_silent ? "does not answer (frozen, or cut off); last seen "
                                         : "is running, ";
    return state + last_seen(status, peer);
  });
  return {true, "slow", cat(opening, name_ranks(ranks), ".\n", who, show_stacks(status, ranks)),
          ranks};
}

}  // namespace instep
