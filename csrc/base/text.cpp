#include "base/text.h"

#include <algorithm>
#include <unordered_map>

namespace instep {
namespace {

constexpr size_t kMostRuns = 8;
constexpr size_t kMostGroups = 6;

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

std::vector<RankGroup> group_ranks(const std::vector<std::string>& value_by_rank) {
  std::vector<RankGroup> groups;
  std::unordered_map<std::string, size_t> position;
  for (size_t rank = 0; rank < value_by_rank.size(); ++rank) {
    const std::string& value = value_by_rank[rank];
    if (value.empty()) continue;
    const auto [found, is_new] = position.try_emplace(value, groups.size());
    if (is_new) groups.push_back({value, {}});
    groups[found->second].ranks.push_back(static_cast<int64_t>(rank));
  }
  return groups;
}

Ranks minority_ranks(const std::vector<RankGroup>& groups) {
  const auto largest =
      std::ranges::max_element(groups, {}, [](const RankGroup& f) { return f.ranks.size(); });
  Ranks odd;
  for (auto group = groups.begin(); group != groups.end(); ++group) {
    if (group != largest) odd.insert(odd.end(), group->ranks.begin(), group->ranks.end());
  }
  std::ranges::sort(odd);
  return odd;
}

std::string format_by_rank(const std::vector<RankGroup>& groups, const std::string& margin) {
  const size_t shown = std::min(groups.size(), kMostGroups);
  std::vector<std::string> labels;
  size_t width = 0;
  for (size_t i = 0; i < shown; ++i) {
    labels.push_back(name_ranks(groups[i].ranks) + ":");
    width = std::max(width, labels.back().size());
  }
  std::string text;
  for (size_t i = 0; i < shown; ++i) {
    labels[i].resize(width + 1, ' ');
    text += cat(margin, labels[i], groups[i].value, "\n");
  }
  if (shown < groups.size()) {
    text += cat(margin, "and ", count_of(groups.size() - shown, "more value"), "\n");
  }
  return text;
}

}  // namespace instep
