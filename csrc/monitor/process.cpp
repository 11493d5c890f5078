#include "monitor/process.h"

#include <cerrno>
#include <fstream>

#include "base/text.h"

namespace instep {

ProcessState look_at_process(int64_t pid) {
  errno = 0;
  std::ifstream file(cat("/proc/", pid, "/stat"));
  std::string line;
  if (!std::getline(file, line)) {
    // Running out of file descriptors here is no evidence against anybody.
    const bool is_missing = errno == ENOENT || errno == ESRCH;
    return {is_missing ? ProcessState::kEnded : ProcessState::kRunning, 0};
  }
  // Field 2 is the command, which may hold anything. The state is field 3, the start time field 22.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  char state = 0;
  fields >> state;
  std::string skipped;
  for (int field = 4; field < 22; ++field) fields >> skipped;
  ProcessState result{ProcessState::kRunning, 0};
  fields >> result.started;
  if (state == 'Z' || state == 'X') result.life = ProcessState::kEnded;
  if (state == 'T' || state == 't') result.life = ProcessState::kStopped;
  return result;
}

}  // namespace instep
