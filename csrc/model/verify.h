#pragma once

#include <ATen/core/Tensor.h>

#include "base/logger.h"
#include "model/manifest.h"
#include "transport/control_channel.h"

namespace instep {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

TensorEntry describe(const NamedTensor& named);

// Throws MismatchError if all ranks' manifests differ. Returns the warning about names, if there is
// one.
Comparison require_same(const std::vector<Manifest>& manifests, const Log& log);

// Compares manifests with the same outcome on every rank, in one 8-byte round when all agree. The
// control channel stays usable after an error. Logs the warning.
void verify(ControlChannel& control, const Manifest& mine, Waiter& waiter, const Log& log);

// Logs the warning in `comparison`, if there is one.
void warn_of_names(const Comparison& comparison, const Log& log);

}  // namespace instep
