#include "monitor/fatal_error.h"

namespace instep {

Diagnosis fatal_error_from(const std::exception_ptr& cause, const std::string& how) {
  try {
    std::rethrow_exception(cause);
  } catch (const Error& error) {
    return {.is_loss = dynamic_cast<const PeerLostError*>(&error) != nullptr,
            .message = error.what()};
  } catch (...) {
    return {.message = "it " + how + " in the middle of an exchange."};
  }
}

void refuse_after(const Diagnosis& fatal_error, const char* subject, const Log& log) {
  const std::string message =
      cat("this ", subject, " cannot go on after an earlier error: ", fatal_error.message);
  if (fatal_error.is_loss) log.raise<PeerLostError>("broken", message);
  log.raise<DesyncError>("broken", message);
}

}  // namespace instep
