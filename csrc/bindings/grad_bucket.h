#pragma once

#include "bindings/python.h"
#include "reducer/destination.h"

namespace instep {

// A real torch.distributed.GradBucket. Needs the GIL.
py::object make_grad_bucket(const HookBucket& bucket);

}  // namespace instep
