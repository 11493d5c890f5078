#pragma once

#include "bindings/python.h"
#include "reductions/bucket_reduction.h"

namespace instep {

// A real torch.distributed.GradBucket. Needs the GIL.
py::object make_grad_bucket(const HookBucket& bucket);

}  // namespace instep
