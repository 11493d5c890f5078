"""torch's ``Join`` protocol: ranks that have run out of data keep the others company.

``Join`` calls a joined rank's hook once for each notice that the active ranks give. They give one
before each forward, and announce with it what will follow, so that the hook knows when to return.
Each call of a sharded optimizer is announced too, since joined ranks still own parameters.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from instep._comm import groups
from instep._ddp import registry

if TYPE_CHECKING:
    from instep._ddp.adapter import Core
    from instep._ddp.wrapper import DistributedDataParallel

# The bits of an announcement.
_STEP = 1
_BUFFERS = 2
_OPTIMIZER = 4  # times its serial number


class Announcer:
    """The side of a rank that still has data."""

    def __init__(self, core: Core) -> None:
        # A forward under no_grad needs announcing only for the sake of other joinables.
        self.announces_evaluation = False
        self._reducer = core.reducer
        self._owes_step = False
        self._is_followed = False

    def before_forward(self, ddp: DistributedDataParallel, steps: bool, buffers: bool) -> None:
        self.settle()
        Join.notify_join_context(ddp)
        self._is_followed = self._reducer.announce(_STEP * steps | _BUFFERS * buffers)
        self._owes_step = steps

    def before_step(self, ddp: DistributedDataParallel) -> None:
        if not self._owes_step:  # a second backward, or one that was not expected to synchronise
            self.before_forward(ddp, steps=True, buffers=False)
        if self._is_followed and (sharder := ddp._core.sharder) is not None:
            for optimizer in sharder.optimizers:  # whose gradients may have been cleared
                if optimizer._briefer.herald is not None:
                    optimizer._perform("catch_up")
        self._owes_step = False

    def before_optimizer(self, wrapper: weakref.ref[DistributedDataParallel], serial: int) -> None:
        if (ddp := wrapper()) is not None and ddp._join_config.enable:
            if not self._owes_step:  # otherwise the joined ranks are listening already
                Join.notify_join_context(ddp)
            self._reducer.announce(_OPTIMIZER * serial)

    def settle(self) -> None:
        """Release joined ranks from waiting for a step that was announced and has not come."""
        if self._owes_step:
            self._owes_step = False
            self._reducer.rest()


class Shadow(JoinHook):
    """The side of a rank that has joined."""

    def __init__(self, ddp: DistributedDataParallel, divide_by_initial_world_size: bool) -> None:
        self._ddp = ddp
        self._weight = float(divide_by_initial_world_size)
        self._own_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] | None = None
        params = set(ddp.parameters())
        self._optimizers = {
            oss._serial: oss
            for oss in registry.optimizers
            if groups.are_alike(oss.group, ddp.process_group)
            and any(member.param in params for member in oss._members)
        }
        announce = ddp._core.start_announcing().before_optimizer
        for serial, oss in self._optimizers.items():
            oss._briefer.herald = functools.partial(announce, weakref.ref(ddp), serial)

    def main_hook(self) -> None:
        core = self._ddp._core
        core.update(self._ddp)
        if self._own_gradients is None:
            sharded = core.sharder.params if core.sharder else set()
            # Copies, since bucket views are about to be overwritten.
            self._own_gradients = [
                (p, None if p.grad is None else p.grad.detach().clone())
                for p in core.tracker.params
                if p not in sharded
            ]
        _, code = core.reducer.follow(self._weight, True)
        if code >= _OPTIMIZER:
            return self._optimizers[code // _OPTIMIZER]._follow()
        if code & _BUFFERS and core.buffer_hook is not None:
            core.buffer_hook.run(core.tracker.buffers)
        elif code & _BUFFERS:
            core.reducer.follow(self._weight, True)
        if code & _STEP:
            self._follow_step()
        if core.buffer_hook is not None:
            core.buffer_hook.wait()

    def _follow_step(self) -> None:
        core = self._ddp._core
        while True:
            # It receives the mean, so that ZeroRedundancyOptimizer's hook can step with it.
            for param in core.tracker.params:
                if (shard := getattr(param.grad, "shard", None)) is None:
                    param.grad = None
                else:
                    shard.rest = None
            kind, code = core.reducer.follow(self._weight, True)
            if kind == "step":
                core.retire_replaced_params()
            if kind != "announcement":
                return
            self._optimizers[code // _OPTIMIZER]._follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        ddp, core = self._ddp, self._ddp._core
        for _, optimizer in sorted(self._optimizers.items()):
            optimizer._catch_up(is_last_joiner)
            optimizer._briefer.herald = None
        for param, gradient in self._own_gradients or ():
            param.grad = gradient
        self._own_gradients = None
        if core.announcer is not None:
            core.announcer.announces_evaluation = False
        ddp.require_forward_param_sync = True
        ddp._authoritative_rank = core.share_state(ddp, is_last_joiner, ddp.forward_sync_buffers)


class SoleJoin(Join):
    """The context that ``ddp.join()`` returns."""

    def __init__(self, ddp: DistributedDataParallel, enable: bool, throw: bool, **kwargs: Any):
        super().__init__([ddp], enable, throw, **kwargs)
        self._announcer = ddp._core.start_announcing()
        self._announcer.announces_evaluation = throw

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        if type is None:
            self._announcer.settle()
        super().__exit__(type, value, traceback)
