#include "monitor/diagnose.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace instep {
namespace {

constexpr size_t kMostProcesses = 4;
constexpr size_t kMostStacks = 2;

Ranks ranks_where(const Evidence& evidence, const std::function<bool(const Witness&)>& holds) {
  Ranks ranks;
  for (int rank = 0; rank < std::ssize(evidence.witnesses); ++rank) {
    if (rank != evidence.rank && holds(evidence.witnesses[rank])) ranks.push_back(rank);
  }
  return ranks;
}

Standing my_standing(const Evidence& evidence) {
  return evidence.mine.with(evidence.wrapper);
}

bool is_behind(const Evidence& evidence, const Report& report) {
  return report.with(evidence.wrapper).rounds < my_standing(evidence).rounds;
}

bool is_waiting_here(const Evidence& evidence, const Witness& witness) {
  return !witness.is_silent && witness.latest &&
         witness.latest->with(evidence.wrapper).awaited >= my_standing(evidence).rounds;
}

// A rank that has done its whole part of this exchange may leave without harm.
bool left_too_early(const Evidence& evidence, const Witness& witness) {
  if (!witness.farewell) return false;
  const Report& report = witness.farewell->report;
  return is_behind(evidence, report) || report.with(evidence.wrapper).place >= Place::kBackward;
}

std::string name_step(const Evidence& evidence, const Standing& standing) {
  return cat(evidence.unit(), " ", standing.steps + 1);
}

std::string name_my_step(const Evidence& evidence) {
  const std::string step = name_step(evidence, my_standing(evidence));
  return evidence.call.empty() ? step : cat(step, " (", evidence.call, ")");
}

const char* advice_on_counts(const Evidence& evidence) {
  if (!evidence.call.empty()) {
    return "Every rank of a group must call the same collectives, in the same order.";
  }
  return "Every rank must run the same steps and collectives, in the same order. If ranks have\n"
         "unequal amounts of data, put the loop in `with ddp.join():`. To drop a bad batch on one\n"
         "rank, call ddp.skip_backward() in place of backward().";
}

// A line for each of the first few `ranks`: who it is, then `about` it.
std::string name_processes(const Evidence& evidence, const Ranks& ranks,
                           const std::function<std::string(const Witness&)>& about) {
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostProcesses); ++i) {
    const Witness& witness = evidence.witnesses[ranks[i]];
    text += cat("  rank ", ranks[i], " (host ", witness.member.host, ", pid ", witness.member.pid,
                ") ", about(witness), "\n");
  }
  if (ranks.size() > kMostProcesses) {
    text += cat("  and ", count_of(ranks.size() - kMostProcesses, "more rank"), "\n");
  }
  return text;
}

std::string show_stacks(const Evidence& evidence, const Ranks& ranks) {
  std::vector<std::string> stacks(evidence.witnesses.size());
  for (const int64_t rank : ranks) {
    const Witness& witness = evidence.witnesses[rank];
    if (witness.latest) stacks[rank] = witness.latest->whereabouts.stack;
  }
  const std::vector<Faction> factions = factions_of(stacks);
  std::string text;
  for (size_t i = 0; i < std::min(factions.size(), kMostStacks); ++i) {
    text += cat("  Python stack of ", name_ranks(factions[i].ranks), ":\n",
                indent(factions[i].value, "    "));
  }
  return text;
}

// Ranks finish steps together, so with no word from a rank, it last finished the step that we did.
std::string last_seen(const Evidence& evidence, const Witness& witness) {
  const Report* report = witness.farewell ? &witness.farewell->report : witness.latest.get();
  const Standing standing = report != nullptr ? report->with(evidence.wrapper)
                                              : Standing{.steps = my_standing(evidence).steps};
  switch (standing.place) {
    case Place::kForward:
      return "in the forward of " + name_step(evidence, standing);
    case Place::kBackward:
      return "in the backward of " + name_step(evidence, standing);
    case Place::kExchange:
      return "in an exchange of " + name_step(evidence, standing);
    case Place::kOutside:
      break;
  }
  return standing.steps == 0 ? cat("before ", evidence.unit(), " 1")
                             : cat("after ", evidence.unit(), " ", standing.steps);
}

// A table of what `ranks` are doing, beside this rank and all who are known to wait with it.
std::string two_sides(const Evidence& evidence, const Ranks& ranks, const std::string& ours,
                      const std::function<std::string(const Witness&)>& theirs) {
  std::vector<std::string> doing(evidence.witnesses.size());
  for (size_t rank = 0; rank < doing.size(); ++rank) {
    if (is_waiting_here(evidence, evidence.witnesses[rank])) doing[rank] = ours;
  }
  doing[evidence.rank] = ours;
  for (const int64_t rank : ranks) doing[rank] = theirs(evidence.witnesses[rank]);
  return tabulate(factions_of(doing), "  ");
}

Verdict lost(const Evidence& evidence, const Ranks& ranks) {
  const std::string who = name_processes(evidence, ranks, [&](const Witness& witness) {
    const std::string how = witness.farewell          ? witness.farewell->how
                            : witness.member.is_local ? "ended without a word"
                                                      : "closed its connection";
    return cat("was last seen ", last_seen(evidence, witness), ", then ", how);
  });
  return {true, "lost",
          cat("lost ", name_ranks(ranks), " in ", name_my_step(evidence), ".\n", who,
              "The cause is in that rank's own output or, if there is none, in its host's kernel\n"
              "log (the out-of-memory killer leaves no other trace)."),
          ranks};
}

Verdict left(const Evidence& evidence, const Ranks& ranks) {
  const Standing mine = my_standing(evidence);
  std::vector<std::string> fates(evidence.witnesses.size(),
                                 cat("finished ", count_of(mine.steps, evidence.unit()),
                                     ", and went on to ", name_my_step(evidence)));
  for (const int64_t rank : ranks) {
    const Farewell& farewell = *evidence.witnesses[rank].farewell;
    fates[rank] =
        cat("finished ", count_of(farewell.report.with(evidence.wrapper).steps, evidence.unit()),
            ", then ", farewell.how);
  }
  return {false, "left",
          cat(name_ranks(ranks), " stopped while others went on.\n",
              tabulate(factions_of(fates), "  "), advice_on_counts(evidence)),
          ranks};
}

// The wrapper in which `witness` waits for a round that this rank's waiting thread has yet to post.
std::optional<Standing> crossing(const Evidence& evidence, const Witness& witness) {
  if (!witness.latest || !is_behind(evidence, *witness.latest)) return std::nullopt;
  // If two threads train two wrappers, one of them may be waiting while the other is free.
  const auto on_one_thread = [&](const Report& report, WrapperId other) {
    return report.with(other).thread == report.with(evidence.wrapper).thread;
  };
  for (const Standing& theirs : witness.latest->standings) {
    if (theirs.awaited > evidence.mine.with(theirs.wrapper).rounds &&
        on_one_thread(*witness.latest, theirs.wrapper) &&
        on_one_thread(evidence.mine, theirs.wrapper)) {
      return theirs;
    }
  }
  return std::nullopt;
}

std::optional<uint64_t> issued_on(const Report& report, const std::string& group) {
  const auto found = std::ranges::find(report.whereabouts.issued, group, &Issued::group);
  if (found == report.whereabouts.issued.end()) return std::nullopt;
  return found->count;
}

// Twice seen at the same line, without having come to this exchange.
bool stands_still(const Evidence& evidence, const Witness& witness) {
  return !witness.is_silent && witness.previous && is_behind(evidence, *witness.latest) &&
         witness.latest->whereabouts.stack == witness.previous->whereabouts.stack;
}

// NCCL returns at once, so such a rank is blocked wherever it next waits for its device.
bool has_issued_more(const Evidence& evidence, const Witness& witness) {
  return stands_still(evidence, witness) &&
         witness.previous->with(evidence.wrapper).collectives > my_standing(evidence).collectives;
}

// In a call on a group of ours, and one that we have not issued.
bool is_blocked_on_us(const Evidence& evidence, const Witness& witness) {
  if (!stands_still(evidence, witness)) return false;
  const Whereabouts& seen = witness.latest->whereabouts;
  if (seen.collective.empty()) return false;
  const auto theirs = issued_on(*witness.latest, seen.collective_group);
  const auto ours = issued_on(evidence.mine, seen.collective_group);
  return theirs && ours && *theirs > *ours &&
         theirs == issued_on(*witness.previous, seen.collective_group);
}

}  // namespace

std::optional<Verdict> judge_absence(const Evidence& evidence) {
  // Deaths first: those who left may only have been quicker to notice one.
  const Ranks dead = ranks_where(evidence, [&](const Witness& witness) {
    return witness.farewell ? witness.farewell->crashed && left_too_early(evidence, witness)
                            : witness.is_gone;
  });
  if (!dead.empty()) return lost(evidence, dead);
  const Ranks away =
      ranks_where(evidence, [&](const Witness& w) { return left_too_early(evidence, w); });
  if (!away.empty()) return left(evidence, away);
  return std::nullopt;
}

std::optional<Verdict> judge_crossed_wrappers(const Evidence& evidence) {
  const Ranks ranks =
      ranks_where(evidence, [&](const Witness& w) { return crossing(evidence, w).has_value(); });
  if (ranks.empty()) return std::nullopt;
  const auto waiting_in = [&](const Standing& standing) {
    return cat("waiting in ", name_step(evidence, standing), " of wrapper ", standing.wrapper + 1);
  };
  const std::string sides = two_sides(
      evidence, ranks, waiting_in(my_standing(evidence)),
      [&](const Witness& witness) { return waiting_in(crossing(evidence, witness).value()); });
  std::vector<WrapperId> theirs;
  for (const int64_t rank : ranks) {
    theirs.push_back(crossing(evidence, evidence.witnesses[rank]).value().wrapper);
  }
  return Verdict{false, "crossed",
                 cat("ranks are waiting for each other in different wrappers.\n", sides,
                     show_stacks(evidence, ranks),
                     "Wrappers are numbered in the order they were made. Run their forwards and\n"
                     "backwards in the same order on every rank."),
                 ranks, theirs};
}

std::optional<Verdict> judge_foreign_collective(const Evidence& evidence) {
  const Ranks ranks = ranks_where(evidence, [&](const Witness& witness) {
    return is_blocked_on_us(evidence, witness) || has_issued_more(evidence, witness);
  });
  if (ranks.empty()) return std::nullopt;
  const std::string ours = "waiting in " + name_my_step(evidence);
  const std::string sides = two_sides(evidence, ranks, ours, [&](const Witness& witness) {
    const std::string& call = witness.latest->whereabouts.collective;
    return cat(call.empty() ? "blocked behind a collective that the others have not issued,"
                            : "blocked in torch.distributed." + call,
               " ", last_seen(evidence, witness));
  });
  return Verdict{false, "deadlock",
                 cat("ranks are waiting for each other in different calls.\n", sides,
                     show_stacks(evidence, ranks), advice_on_counts(evidence)),
                 ranks};
}

Verdict describe_delay(const Evidence& evidence, Seconds waited) {
  Ranks ranks = ranks_where(evidence, [&](const Witness& witness) {
    return !witness.farewell && (witness.is_silent || is_behind(evidence, *witness.latest));
  });
  if (ranks.empty()) {
    ranks = ranks_where(evidence, [&](const Witness& w) { return !is_waiting_here(evidence, w); });
  }
  const std::string opening =
      cat(name_my_step(evidence), " has waited ", std::round(waited * 10) / 10, " s for ");
  if (ranks.empty()) {
    return {true, "slow",
            opening + "data. Every rank has arrived and answers, so suspect the network.\n", ranks};
  }
  const std::string who = name_processes(evidence, ranks, [&](const Witness& witness) {
    const char* state = witness.is_stopped  ? "is stopped (by a signal or a debugger); last seen "
                        : witness.is_silent ? "does not answer (frozen, or cut off); last seen "
                                            : "is running, ";
    return state + last_seen(evidence, witness);
  });
  return {true, "slow", cat(opening, name_ranks(ranks), ".\n", who, show_stacks(evidence, ranks)),
          ranks};
}

}  // namespace instep
