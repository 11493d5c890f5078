"""torch's ``Join`` protocol, on a rank that still has data.

``Join`` calls a joined rank's hook once for each notice that the active ranks give. They give one
before each forward, and announce with it what will follow, so that the hook knows when to return.
Each call of a sharded optimizer is announced too, since joined ranks still own parameters.
"""

from __future__ import annotations

import weakref

from torch.distributed.algorithms.join import Join

from instep import _C
from instep._ddp.interfaces import GradientSharder, Wrapper

# The bits of an announcement.
STEP = 1
BUFFERS = 2
OPTIMIZER = 4  # times its serial number


class JoinNotifier:
    def __init__(self, reducer: _C.Reducer) -> None:
        # A forward under no_grad needs announcing only for the sake of other joinables.
        self.announces_evaluation = False
        # Under ddp.join(), where joined ranks listen for announcements and need no notice.
        self.is_only_joinable = False
        self._reducer = reducer
        self._is_step_announced = False
        self._is_shadowed = False

    def before_forward(self, ddp: Wrapper, steps: bool, buffers: bool) -> None:
        self.settle()
        self._is_shadowed = self._announce(ddp, STEP * steps | BUFFERS * buffers)
        self._is_step_announced = steps

    def before_step(self, ddp: Wrapper, sharder: GradientSharder | None) -> None:
        if (
            not self._is_step_announced
        ):  # a second backward, or one that was not expected to synchronise
            self.before_forward(ddp, steps=True, buffers=False)
        if self._is_shadowed and sharder is not None:
            for optimizer in sharder.optimizers:  # whose gradients may have been cleared
                if optimizer.notify_joined is not None:
                    optimizer.notify_joined()
                    optimizer.catch_up(is_active=True)
        self._is_step_announced = False

    def before_optimizer(self, wrapper: weakref.ref[Wrapper], serial: int) -> None:
        if (ddp := wrapper()) is not None and ddp._join_config.enable:
            self._announce(ddp, OPTIMIZER * serial)

    def _announce(self, ddp: Wrapper, code: int) -> bool:
        """Returns whether any rank has joined."""
        # Once a step is announced, the joined ranks are listening already.
        if not self.is_only_joinable and not self._is_step_announced:
            Join.notify_join_context(ddp)
        is_shadowed = self._reducer.announce(code)
        if is_shadowed and self.is_only_joinable and ddp._join_config.throw_on_early_termination:
            raise RuntimeError(
                "Detected at least one rank that exhausted inputs, and join() was given "
                "throw_on_early_termination=True."
            )
        return is_shadowed

    def settle(self) -> None:
        """Release joined ranks from waiting for a step that was announced and has not come."""
        if self._is_step_announced:
            self._is_step_announced = False
            self._reducer.skip_announced_step()
