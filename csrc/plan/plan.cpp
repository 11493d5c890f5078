#include "plan/plan.h"

#include <algorithm>

namespace instep {

Plan make_plan(std::vector<Item> items, std::span<const ReadyOrder> ready_orders,
               std::span<const size_t> limits) {
  // Among equals the parameter registered last goes first, as it would in a chain of layers.
  const auto place = [&](size_t index) {
    return std::pair(ready_orders[index], ready_orders.size() - index);
  };
  std::ranges::sort(items, {}, [&](const Item& item) { return place(item.index); });
  const auto late =
      std::ranges::find(items, kLate, [&](const Item& i) { return ready_orders[i.index]; });

  Plan plan;
  plan.buckets = assign_by_size({items.begin(), late}, limits);
  plan.early_buckets = plan.buckets.size();
  for (Bucket& bucket : assign_by_size({late, items.end()}, limits.last(1))) {
    plan.buckets.push_back(std::move(bucket));
  }
  std::ranges::sort(plan.buckets, {}, [&](const Bucket& b) { return place(b.members.back()); });

  plan.bucket_of.assign(ready_orders.size(), Plan::kNoBucket);
  for (size_t b = 0; b < plan.buckets.size(); ++b) {
    for (const size_t index : plan.buckets[b].members) plan.bucket_of[index] = b;
  }
  return plan;
}

}  // namespace instep
