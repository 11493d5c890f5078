#pragma once

#include <ATen/core/ivalue.h>

#include "transport/waiter.h"

namespace instep {

// Returns once `future` has completed, with a value or an error, calling `waiter` meanwhile.
void await(c10::ivalue::Future& future, Waiter& waiter);

}  // namespace instep
