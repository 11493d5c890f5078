// Keeps averaged gradients differentiable under create_graph=True.
#pragma once

#include "reductions/bucket_reduction.h"

namespace instep {

// Averages `derivatives`, one per parameter in `params`, in place and across ranks.
using AverageFunction =
    std::function<void(const std::vector<size_t>& params, Tensors& derivatives)>;

// Takes the gradients that carry a graph away from the parameters, leaving plain copies to be
// averaged. Returns them by parameter.
Tensors detach_gradients(Replica& replica);

// Makes each averaged gradient a function of this rank's own, from `detach_gradients`. The
// derivative of a mean is the mean of the derivatives; `scale` is this rank's share times the
// number of ranks. Returns the new gradients.
Tensors attach_gradients(Replica& replica, const States& states, const Tensors& own, double scale,
                         const AverageFunction& average);

}  // namespace instep
