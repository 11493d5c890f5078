#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/errors.h"

namespace instep {

using Value = std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                           std::vector<std::string>, std::vector<std::vector<std::string>>>;
using Fields = std::map<std::string, Value>;

// Something worth telling the user. `kind` is "error", "warning", "plan" or "step".
struct Event {
  std::string kind;
  std::string message;
  Fields fields;
};

// The hook through which events leave the core. Called from any thread; must not throw.
class Logger {
 public:
  virtual ~Logger() = default;
  virtual void record(const Event& event) = 0;
  // Step events cost time on every step, so they are built only when somebody listens.
  virtual bool wants_steps() const = 0;
};

// A weak handle on a Logger: once its owner drops it, events go nowhere and errors still throw.
class Log {
 public:
  Log() = default;
  explicit Log(std::weak_ptr<Logger> logger) : logger_(std::move(logger)) {}

  void record(const Event& event) const;
  bool wants_steps() const;
  void warn(const std::string& cause, const std::string& message, Fields fields = {}) const;
  // Records an error that the caller will not throw, or will throw itself.
  void error(const std::string& cause, const std::string& message, Fields fields = {}) const;

  template <typename E = Error>
  [[noreturn]] void raise(const std::string& cause, const std::string& message,
                          Fields fields = {}) const {
    error(cause, message, std::move(fields));
    throw E(message);
  }

 private:
  std::weak_ptr<Logger> logger_;
};

}  // namespace instep
