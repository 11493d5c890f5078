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

// The same on every rank, at the cost of one 8-byte round when all agree, leaving the mailbox
// usable. Logs the warning.
void verify(Mailbox& mailbox, const Manifest& mine, Waiter& waiter, const Log& log);

// Logs the warning in `comparison`, if there is one.
void warn_of_names(const Comparison& comparison, const Log& log);

}  // namespace instep
