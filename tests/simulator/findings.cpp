#include "findings.h"

#include <mutex>
#include <set>
#include <utility>

namespace sim {
namespace {

struct Records {
  std::mutex mutex;
  std::set<std::string> findings;
  std::map<std::string, int64_t> counts;
};

// Never destroyed, like all of the simulator's state: streams run until the process ends.
Records& records() {
  static auto* const records = new Records;
  return *records;
}

}  // namespace

void report(const std::string& finding) {
  const std::scoped_lock lock(records().mutex);
  records().findings.insert(finding);
}

std::vector<std::string> take_findings() {
  const std::scoped_lock lock(records().mutex);
  const auto findings = std::exchange(records().findings, {});
  return {findings.begin(), findings.end()};
}

void count(const std::string& what) {
  const std::scoped_lock lock(records().mutex);
  ++records().counts[what];
}

std::map<std::string, int64_t> take_counts() {
  const std::scoped_lock lock(records().mutex);
  return std::exchange(records().counts, {});
}

}  // namespace sim
