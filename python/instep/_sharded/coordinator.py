"""Runs a sharded optimizer's collective calls on all ranks, those that have joined included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from instep import _C
from instep._ddp import registry
from instep._sharded import saving, update
from instep._sharded.join import JoinSync
from instep._sharded.overlaps import refuse_overlaps
from instep._sharded.protocol import OptimizerCall
from instep._sharded.sharded_grad import ShardedGrad
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards

# A joined rank learns a call by its name. Each runs f(shards, active ranks' values, *arguments).
_BODIES: dict[str, Callable[..., Any]] = {
    "step": update.step,
    "unscale": update.unscale,
    "clip_grad_norm": update.clip_grad_norm,
    "consolidate_state_dict": saving.gather,
    "state_dict": saving.gather,
    "distributed_checkpoint": saving.scatter,
    "catch_up": lambda *_: None,
}
_READING_GRADIENTS = ("step", "unscale", "clip_grad_norm")


class Coordinator:
    """A ``JoinedOptimizer`` for the wrapper, and a ``GradientOwner`` for sharded gradients."""

    def __init__(self, shards: Shards, group: dist.ProcessGroup) -> None:
        self.shards = shards
        self.group = group
        self.serial = 0
        # The recipient of consolidate_state_dict and what it got, until the state changes.
        self.consolidated: tuple[int, saving.State | None] | None = None
        # Set while one of instep's wrappers is in join(). It tells joined ranks of each call.
        self.notify_joined: Callable[[], None] | None = None
        self._join_sync = JoinSync(shards)

    def register(self, optimizer: torch.optim.Optimizer) -> None:
        self.serial = registry.add_optimizer(optimizer, self)

    def params(self) -> list[torch.Tensor]:
        return [sharded.param for sharded in self.shards.params]

    def refresh(self) -> None:
        """Catch up with parameters that were cast or moved."""
        moved = _C.moved_params(self.shards.params)
        if moved and self.shards.world_size > 1:
            refuse_overlaps(self.shards.params)
        for index in moved:
            sharded = self.shards.params[index]
            gradient = sharded.param.grad
            has_state = sharded.param in self.shards.outer.state
            sharded.refresh(has_state or isinstance(gradient, ShardedGrad))
            self.shards.comm.use_device(sharded.param.device)
            if isinstance(gradient, ShardedGrad) and sharded.placeholder is None:
                sharded.param.grad = sharded.placeholder = ShardedGrad.of(index, self)
                sharded.placeholder.take_over(gradient)

    def layout_of(self, index: int) -> ShardedParam:
        return self.shards.params[index]

    def note_edit(self, index: int, name: str, args: Any, kwargs: Any) -> None:
        if self.notify_joined is not None:
            self._join_sync.note_edit(index, name, args, kwargs)

    def unscale(self, indices: list[int], inverse: float) -> bool:
        return bool(self.call("unscale", indices, own=inverse))

    def call(self, name: str, /, *arguments: Any, own: Any = None, **options: Any) -> Any:
        if self.notify_joined is not None:
            self.notify_joined()
        return self._take_part(OptimizerCall(name, arguments, own), options)

    def shadow(self) -> None:
        self._take_part(None, {})

    def catch_up(self, is_active: bool) -> None:
        self._take_part(OptimizerCall("catch_up", ()) if is_active else None, {})

    def _take_part(self, mine: OptimizerCall | None, options: dict[str, Any]) -> Any:
        self.refresh()
        calls = {rank: call for rank, call in enumerate(self.shards.comm.begin(mine)) if call}
        name, arguments, _ = next(iter(calls.values()))
        if name == "step":
            self.consolidated = None
        try:
            with self._join_sync.synced(list(calls), name in _READING_GRADIENTS):
                values = [call.own for call in calls.values()]
                return _BODIES[name](self.shards, values, *arguments, **options)
        finally:
            self.shards.comm.end()


class OSSJoinHook(JoinHook):
    """For ``Join([ddp, oss])``. Beside torch's wrapper it expects one step for each forward."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def main_hook(self) -> None:
        if self._coordinator.notify_joined is None:
            self._coordinator.shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._coordinator.catch_up(is_last_joiner)
