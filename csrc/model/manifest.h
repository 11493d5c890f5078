// What ranks must agree on before they can average, and the comparison of their accounts of it.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/logger.h"
#include "base/text.h"
#include "transport/control_channel.h"

namespace instep {

struct TensorEntry {
  std::string name;  // empty if the caller gave none
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  // empty for a sparse layout
  std::string dtype;
  std::string device_type;
  std::string layout;
  bool requires_grad = false;

  void fields(auto& io) { io(name, sizes, strides, dtype, device_type, layout, requires_grad); }
};

// An option of the wrapper that changes what is exchanged.
struct Setting {
  std::string name;
  std::string value;

  void fields(auto& io) { io(name, value); }
};

struct Manifest {
  std::vector<TensorEntry> params;
  std::vector<TensorEntry> buffers;
  std::vector<Setting> settings;

  void fields(auto& io) { io(params, buffers, settings); }
};

// Equal for manifests that `compare` finds nothing to say about. Strides that address nothing (of a
// dimension of size 1, or of an empty tensor) do not count.
uint64_t digest(const Manifest& manifest);

// By parameter, whether it requires grad in any of them.
std::vector<bool> trainable_somewhere(const std::vector<Manifest>& manifests);
// Makes the chosen parameters trainable, and leaves nothing of the others but their names.
void describe_only(Manifest& manifest, const std::vector<bool>& chosen);

// Takes out the buffers that all ranks have, but in different sizes. Returns their names.
std::set<std::string> remove_resized_buffers(std::vector<Manifest>& manifests);

struct Comparison {
  // Says how the models differ. Empty if they can be averaged.
  std::string error;
  // Says that tensors which match in every other way have different names.
  std::string warning;
  std::vector<std::string> names;  // of what differs
  Ranks ranks;                     // that differ from the majority
};

// A pure function of all ranks' manifests, in rank order, so that every rank says the same.
Comparison compare(const std::vector<Manifest>& manifests);
// Throws its error as a MismatchError, and logs its warning if that is wanted. Returns whether it
// did.
bool require_same(const std::vector<Manifest>& manifests, bool warns, const Log& log);
// The same for ranks that have no communicator, in one 8-byte round when all agree.
void verify(ControlChannel& control, const Manifest& mine, Waiter& waiter, const Log& log);

}  // namespace instep
