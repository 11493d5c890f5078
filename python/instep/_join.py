"""torch's ``Join`` protocol: ranks that have run out of data keep the others company.

``Join`` calls a joined rank's hook once for each notice that the active ranks give. They give one
before each forward, and announce with it what will follow, so that the hook knows when to return.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

if TYPE_CHECKING:
    from instep._core import Core
    from instep._ddp import DistributedDataParallel

# The bits of an announcement.
_STEP = 1
_BUFFERS = 2


class Announcer:
    """The side of a rank that still has data."""

    def __init__(self, core: Core) -> None:
        # A forward under no_grad needs announcing only for the sake of other joinables.
        self.announces_evaluation = False
        self._reducer = core.reducer
        self._owes_step = False

    def before_forward(self, ddp: DistributedDataParallel, steps: bool, buffers: bool) -> None:
        self.settle()
        Join.notify_join_context(ddp)
        self._reducer.announce(_STEP * steps | _BUFFERS * buffers)
        self._owes_step = steps

    def before_step(self, ddp: DistributedDataParallel) -> None:
        if not self._owes_step:  # a second backward, or one that was not expected to synchronise
            self.before_forward(ddp, steps=True, buffers=False)
        self._owes_step = False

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

    def main_hook(self) -> None:
        core = self._ddp._core
        if self._own_gradients is None:
            # Copies, since bucket views are about to be overwritten.
            self._own_gradients = [
                (p, None if p.grad is None else p.grad.detach().clone())
                for p in core.tracker.params
            ]
        core.update(self._ddp)
        _, code = core.reducer.follow(self._weight, True)
        if code & _BUFFERS and core.buffer_hook is not None:
            core.buffer_hook.run(core.tracker.buffers)
        elif code & _BUFFERS:
            core.reducer.follow(self._weight, True)
        if code & _STEP:
            # It receives the mean, so that a sharded optimizer's hook can step with it.
            for param in core.tracker.params:
                param.grad = None
            core.reducer.follow(self._weight, True)
        if core.buffer_hook is not None:
            core.buffer_hook.wait()

    def post_hook(self, is_last_joiner: bool) -> None:
        ddp, core = self._ddp, self._ddp._core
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
