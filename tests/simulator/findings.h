// What the simulator tells a test. Thread safe.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace sim {

// A finding is a fault in the program that runs on the device.
void report(const std::string& finding);
std::vector<std::string> take_findings();

void count(const std::string& what);
std::map<std::string, int64_t> take_counts();

}  // namespace sim
