#pragma once

#include <algorithm>
#include <vector>

namespace instep {

// Which ranks share a host, as one rank sees it.
class Hosts {
 public:
  // Hosts are numbered from 0 with no gaps.
  Hosts(int rank, std::vector<int> host_by_rank)
      : rank_(rank), host_of_(std::move(host_by_rank)), members_(std::ranges::max(host_of_) + 1) {
    for (int other = 0; other < size(); ++other) members_[host_of_[other]].push_back(other);
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(host_of_.size()); }
  int count() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  // By host, each in ascending order.
  const std::vector<std::vector<int>>& members() const { return members_; }

  const std::vector<int>& neighbours() const { return members_[host_of_[rank_]]; }
  int local_size() const { return static_cast<int>(neighbours().size()); }
  int local_rank() const {
    return static_cast<int>(std::ranges::find(neighbours(), rank_) - neighbours().begin());
  }

  size_t fewest_ranks() const { return std::ranges::min(members_, {}, &Members::size).size(); }
  size_t most_ranks() const { return std::ranges::max(members_, {}, &Members::size).size(); }

 private:
  using Members = std::vector<int>;

  int rank_;
  std::vector<int> host_of_;
  std::vector<Members> members_;
};

}  // namespace instep
