#pragma once

#include <map>

#include "comm/communicator.h"
#include "model/replica.h"
#include "observers/sketch.h"

namespace instep {

// The parameters that differ, by their index, each with the ranks that are the odd ones.
using Drift = std::map<size_t, Ranks>;

// Tells replicas that stay apart from those that differ by rounding, or by something that does not
// last, such as noise that each rank adds to its weights for one forward.
class Distances {
 public:
  enum Finding : uint8_t { kClose, kApart, kStillApart };

  // Collective. All ranks get the same finding for each parameter of `drift`.
  std::vector<Finding> measure(Communicator& comm, const Replica& replica, const Drift& drift,
                               uint64_t steps);

 private:
  struct Distance {
    Sketch apart;
    int64_t votes = 0;  // measurements that found much the same as the last, less the others
  };

  std::map<size_t, Distance> from_root_;  // this rank's, at the last measurement
};

}  // namespace instep
