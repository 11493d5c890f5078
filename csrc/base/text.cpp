#include "base/text.h"

#include <algorithm>
#include <unordered_map>

namespace instep {
namespace {

constexpr size_t kMostRuns = 8;
constexpr size_t kMostFactions = 6;

}  // namespace

std::string name_ranks(const Ranks& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  size_t runs = 0;
  for (size_t first = 0; first < ranks.size(); ++runs) {
    if (runs == kMostRuns) return cat(text, " and ", ranks.size() - first, " more");
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string count_of(uint64_t count, const std::string& noun) {
  return cat(count, " ", noun, count == 1 ? "" : "s");
}

std::string list_of(const std::vector<int64_t>& values) {
  std::string text = "[";
  for (size_t i = 0; i < values.size(); ++i) {
    text += (i == 0 ? "" : ", ") + std::to_string(values[i]);
  }
  return text + "]";
}

std::string indent(const std::string& text, const std::string& margin) {
  std::istringstream lines(text);
  std::string result;
  for (std::string line; std::getline(lines, line);) result += cat(margin, line, "\n");
  return result;
}

std::vector<Faction> factions_of(const std::vector<std::string>& value_by_rank) {
  std::vector<Faction> factions;
  std::unordered_map<std::string, size_t> position;
  for (size_t rank = 0; rank < value_by_rank.size(); ++rank) {
    const std::string& value = value_by_rank[rank];
    if (value.empty()) continue;
    const auto [found, is_new] = position.try_emplace(value, factions.size());
    if (is_new) factions.push_back({value, {}});
    factions[found->second].ranks.push_back(static_cast<int64_t>(rank));
  }
  return factions;
}

Ranks odd_ranks(const std::vector<Faction>& factions) {
  const auto largest =
      std::ranges::max_element(factions, {}, [](const Faction& f) { return f.ranks.size(); });
  Ranks odd;
  for (auto faction = factions.begin(); faction != factions.end(); ++faction) {
    if (faction != largest) odd.insert(odd.end(), faction->ranks.begin(), faction->ranks.end());
  }
  std::ranges::sort(odd);
  return odd;
}

std::string tabulate(const std::vector<Faction>& factions, const std::string& margin) {
  const size_t shown = std::min(factions.size(), kMostFactions);
  std::vector<std::string> labels;
  size_t width = 0;
  for (size_t i = 0; i < shown; ++i) {
    labels.push_back(name_ranks(factions[i].ranks) + ":");
    width = std::max(width, labels.back().size());
  }
  std::string text;
  for (size_t i = 0; i < shown; ++i) {
    labels[i].resize(width + 1, ' ');
    text += cat(margin, labels[i], factions[i].value, "\n");
  }
  if (shown < factions.size()) {
    text += cat(margin, "and ", count_of(factions.size() - shown, "more value"), "\n");
  }
  return text;
}

}  // namespace instep
