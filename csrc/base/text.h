// The wording that all messages share.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

namespace instep {

using Ranks = std::vector<int64_t>;

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// "rank 3" or "ranks 0-2, 4-7", from ascending ranks. A long list is cut with a count.
std::string name_ranks(const Ranks& ranks);

// "1 step", "2 steps".
std::string count_of(uint64_t count, const std::string& noun);

// "[10, 512]".
std::string list_of(const std::vector<int64_t>& values);

// Puts `margin` before each line of `text`, and ends the last line.
std::string indent(const std::string& text, const std::string& margin);

// The ranks that share each value, in order of first appearance. Ranks with an empty value are
// left out.
struct RankGroup {
  std::string value;
  Ranks ranks;
};
std::vector<RankGroup> group_ranks(const std::vector<std::string>& value_by_rank);

// The ranks outside the largest group (the earliest, if several are as large).
Ranks minority_ranks(const std::vector<RankGroup>& groups);

// One aligned "ranks 0-2: value" line for each group. A long table is cut with a count.
std::string format_by_rank(const std::vector<RankGroup>& groups, const std::string& margin);

}  // namespace instep
