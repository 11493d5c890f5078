#include "monitor/process.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>

#include "base/text.h"

namespace instep {
namespace {

// Written before the handler is installed.
pid_t obeyed_process = 0;
pid_t obeying_process = 0;
pid_t first_parent = 0;

void on_sigterm(int number, siginfo_t* info, void*) {
  if (getpid() != obeying_process) {  // a fork has inherited the handler
    (void)std::signal(number, SIG_DFL);
    (void)std::raise(number);
    return;
  }
  const int errno_before = errno;
  const bool is_orphan = getppid() != first_parent || kill(obeyed_process, 0) != 0;
  if (info->si_pid == obeyed_process || is_orphan) _exit(0);
  errno = errno_before;
}

}  // namespace

void obey_sigterm_only_from(int64_t owner) {
  obeyed_process = static_cast<pid_t>(owner);
  obeying_process = getpid();
  first_parent = getppid();
  struct sigaction action = {};
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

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
