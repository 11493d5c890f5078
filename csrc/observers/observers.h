// The features that act around a Reducer's steps.
#pragma once

#include "reducer/reducer.h"

namespace instep {

// These two check the numbers themselves. Every rank draws its finding from the same headers.
std::shared_ptr<StepObserver> make_drift_check();
std::shared_ptr<StepObserver> make_non_finite_check();
// Warns once of each rank that keeps the others waiting.
std::shared_ptr<StepObserver> make_straggler_check();
// Keeps averaged gradients differentiable under create_graph=True.
std::shared_ptr<StepObserver> make_second_order(std::weak_ptr<Reducer> reducer);

// torch.distributed.autograd keeps gradients in a context, and not in `.grad`.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces, with defaults and no state
struct DistAutograd : GradientStore, StepObserver {};
// With `copies`, neither the results nor `.grad` are left as views of a bucket.
std::shared_ptr<DistAutograd> make_dist_autograd(bool copies, Log log);

// Collective. Throws MismatchError unless all ranks' parameters hold the same bits.
void verify_values(Reducer& reducer, bool with_frozen);

}  // namespace instep
