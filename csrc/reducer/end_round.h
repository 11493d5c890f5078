#pragma once

#include "reducer/step_context.h"

namespace instep {

// What is true of one parameter's gradient at the end of backward. Ranks combine theirs with "or".
enum GradientState : uint8_t {
  kDirty = 1,     // it holds local contributions that have not been averaged
  kDense = 2,     // a rank that counts has a dense one
  kSparse = 4,    // a rank that counts has a sparse one
  kLateGrad = 8,  // more arrived after its bucket had left
};

// The round of headers that follows a backward. Not thread safe.
class EndRound {
 public:
  explicit EndRound(StepContext& context) : context_(context) {}

  // `states` are this rank's GradientStates, by parameter.
  void post(Header header, std::vector<uint8_t> states);
  void collect();
  // After that, throws DesyncError if a bucket may have paired with one of the user's collectives.
  void check_order(const Headers& begin_headers, Hold hold) const;

  const Headers& headers() const { return headers_; }
  // These are about this rank after `post`, and about all ranks after `collect`.
  bool has_state(size_t param, uint8_t all_of) const { return (states_[param] & all_of) == all_of; }
  bool has_gradient(size_t param) const {
    return !states_.empty() && (states_[param] & (kDense | kSparse)) != 0;
  }
  void add_state(size_t param, GradientState state) { states_[param] |= state; }

 private:
  Communicator& comm() const { return *context_.comm; }

  StepContext& context_;
  Headers headers_;
  std::vector<uint8_t> states_;
};

}  // namespace instep
