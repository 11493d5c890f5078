"""``optimize_ddp="python_reducer"``: the user asks the compiler to own the communication.

Compiled autograd runs no C++ hooks, so each gradient is averaged by a collective that it can trace.
The reducer only sets the model up: steps get none of its checks.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from instep._ddp.interfaces import Wrapper


def is_wanted() -> bool:
    config = sys.modules.get("torch._dynamo.config")
    return config is not None and config.optimize_ddp == "python_reducer"


class PythonReducer:
    def __init__(self, ddp: Wrapper, params: Sequence[torch.Tensor]) -> None:
        from torch.distributed._functional_collectives import all_reduce

        self.comm_hook: tuple[object, Callable[..., Any]] | None = None
        wrapper = weakref.ref(ddp)

        def average(param: torch.Tensor) -> None:
            ddp = wrapper()
            if ddp is None or not ddp.require_backward_grad_sync or param.grad is None:
                return
            if self.comm_hook is not None:
                state, hook = self.comm_hook
                hook(state, (param.grad, param))
            else:
                group = ddp.process_group
                param.grad.copy_(all_reduce(param.grad / group.size(), "sum", group))

        for param in params:
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(average)
