"""Optimizers that ``_apply_optimizer_in_backward`` attached to parameters.

Left alone, they would step on this rank's own gradient. They step after the mean instead.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch


class InBackwardOptimizers:
    def __init__(self) -> None:
        self._params: list[Any] = []

    def take_over(self, params: Sequence[torch.Tensor]) -> bool:
        """Returns whether there are any."""
        self._params = [param for param in params if hasattr(param, "_in_backward_optimizers")]
        source = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
        if source is not None:
            for param in self._params:
                for handle in source.param_to_optim_hook_handle_map.get(param, ()):
                    handle.remove()
        return bool(self._params)

    def step(self) -> None:
        for param in self._params:
            if param.grad is not None:
                for optimizer in param._in_backward_optimizers:
                    optimizer.step()
                param.grad = None
