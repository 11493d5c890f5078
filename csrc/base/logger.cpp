#include "base/logger.h"

namespace instep {

void Log::record(const Event& event) const {
  if (auto logger = logger_.lock()) logger->record(event);
}

bool Log::wants_steps() const {
  auto logger = logger_.lock();
  return logger && logger->wants_steps();
}

void Log::warn(const std::string& cause, const std::string& message, Fields fields) const {
  fields["cause"] = cause;
  record({"warning", message, std::move(fields)});
}

void Log::error(const std::string& cause, const std::string& message, Fields fields) const {
  fields["cause"] = cause;
  record({"error", message, std::move(fields)});
}

}  // namespace instep
