"""The ``mixed_precision`` argument: compute with low-precision copies of the parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def cast_inputs(inputs: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: _cast(tensor, dtype), inputs)


def install(module: nn.Module, config: Any) -> None:
    if config.buffer_dtype is not None:
        for buffer in module.buffers():
            if not getattr(buffer, "_ddp_ignored", False):
                buffer.data = _cast(buffer, config.buffer_dtype)
    if config.param_dtype is not None:
        stand_ins = StandIns(config.param_dtype)
        # On every submodule, because checkpointing calls them again during backward.
        for child in module.modules():
            child.register_forward_pre_hook(stand_ins.enter, prepend=True)
            child.register_forward_hook(stand_ins.leave, always_call=True)


def restore(module: nn.Module) -> None:
    """Put the real parameters back after a forward that was broken off."""
    for hook in module._forward_hooks.values():
        if isinstance(stand_ins := getattr(hook, "__self__", None), StandIns):
            stand_ins.depth = 0
            stand_ins.leave()


class StandIns:
    """While a module runs, differentiable casts stand in for its parameters.

    So gradients reach the real parameters in full precision, and nothing else ever sees the casts.
    Pickled modules refer to this class and its attributes by name.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.depth = 0
        self.displaced: list[tuple[dict[str, Any], str, torch.Tensor]] = []

    def enter(self, module: nn.Module, _: object) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        casts: dict[int, torch.Tensor] = {}  # tied parameters stay tied
        for child in module.modules():
            slots: dict[str, Any] = child._parameters
            for name, param in slots.items():
                if param is not None and not getattr(param, "_ddp_ignored", False):
                    if id(param) not in casts:
                        casts[id(param)] = _cast(param, self.dtype)
                    self.displaced.append((slots, name, param))
                    slots[name] = casts[id(param)]

    def leave(self, *_: object) -> None:
        self.depth = max(self.depth - 1, 0)
        while self.depth == 0 and self.displaced:
            slots, name, param = self.displaced.pop()
            slots[name] = param
