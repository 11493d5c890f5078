// The reducer's plan: which gradients travel together, and in what order.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "plan/assign.h"

namespace instep {

// A parameter's place in the order in which gradients arrive; lower is earlier.
using ReadyOrder = uint32_t;
// The ready order of a parameter whose gradient cannot be counted on before backward ends.
inline constexpr ReadyOrder kLate = std::numeric_limits<ReadyOrder>::max();

struct Plan {
  static constexpr size_t kNoBucket = std::numeric_limits<size_t>::max();

  std::vector<Bucket> buckets;    // in the order they start
  std::vector<size_t> bucket_of;  // by parameter; kNoBucket for a frozen one
  size_t early_buckets = 0;       // how many buckets come before those of late parameters

  bool operator==(const Plan&) const = default;
};

// Plans `items`, the trainable parameters, whose indices point into `ready_orders`. Late parameters
// come last and in buckets of their own, so that they hold nothing else up. The result depends on
// neither the hashes nor the ids of keys, which differ between ranks that use different devices.
Plan make_plan(std::vector<Item> items, std::span<const ReadyOrder> ready_orders,
               std::span<const size_t> limits);

}  // namespace instep
