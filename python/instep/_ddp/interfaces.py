"""What the wrapper's features know of the wrapper, and of sharding, which are built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from instep import _C
from instep._ddp.tracker import ModuleTracker

# Typed loosely, since torch leaves nearly all of it without annotations.
TorchDDP: Any = nn.parallel.DistributedDataParallel


class Wrapper(TorchDDP):  # type: ignore[misc]
    """The wrapper's attributes that the features read."""

    _bucket_limits: list[int]  # in bytes; empty for the default
    _delay_all_reduce_params: list[torch.Tensor]
    device_type: str
    is_multi_device_module: bool
    mixed_precision: Any
    module: nn.Module
    require_backward_grad_sync: bool
    require_forward_param_sync: bool


class JoinedOptimizer(Protocol):
    """A sharded optimizer, whose calls a rank must take part in even after it has joined."""

    group: dist.ProcessGroup
    serial: int  # the same on every rank of the group
    notify_joined: Callable[[], None] | None  # called before each of its collective calls

    def params(self) -> list[torch.Tensor]: ...
    def shadow(self) -> None: ...
    def catch_up(self, is_active: bool) -> None: ...


class GradientSharder(Protocol):
    """Tells the reducer which rank owns each part of each gradient."""

    params: set[torch.Tensor]

    @property
    def optimizers(self) -> Sequence[JoinedOptimizer]: ...
    def on_group(self, group: dist.ProcessGroup) -> GradientSharder: ...
    def update(self, reducer: _C.Reducer, tracker: ModuleTracker, has_new_params: bool) -> None: ...
