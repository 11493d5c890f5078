// Once ranks are out of step, everything that would communicate refuses at once.
#pragma once

#include <exception>

#include "base/logger.h"
#include "monitor/status.h"

namespace instep {

// What to remember of `cause`. If that is not one of our errors, `how` completes "it ...".
Diagnosis fatal_error_from(const std::exception_ptr& cause, const std::string& how);

// `subject` completes "this ... cannot go on".
[[noreturn]] void refuse_after(const Diagnosis& fatal_error, const char* subject, const Log& log);

}  // namespace instep
