"""Follows one pass through the body of the training loop, and cancels it if a rank is lost."""

from __future__ import annotations

import enum
import functools

import torch

from instep._ddp.adapter import ReducerAdapter
from instep._run.members import Members
from instep._run.snapshot import Snapshots
from instep._run.state import TrainingState


class Outcome(enum.Enum):
    FINISHED = enum.auto()
    UNDONE = enum.auto()  # the state is as it was before the pass
    SPOILT = enum.auto()  # it is neither that nor the next


class Steps:
    """The wrappers and the optimizers report to it. With no snapshots, nothing can be undone."""

    def __init__(self, state: TrainingState, members: Members, keeps_snapshots: bool) -> None:
        self._state = state
        self._members = members
        self._snapshots = Snapshots(state) if keeps_snapshots else None
        self._adapters: list[ReducerAdapter] = [wrapper._adapter for wrapper in state.wrappers]
        # Its version shows an update that no optimizer has reported.
        self._witness = [p for p in state.params() if p.requires_grad][-1:]
        self.has_gradients = False  # that no optimizer has used yet
        self.is_open = False
        self.has_trained = False
        self._weight: int | None = None
        self._is_cancelled = False
        self._is_averaging = False
        self._updates = 0
        self._earlier_updates = len(state.optimizers)
        self._versions: list[int] = []
        # An update that a backward follows in the same pass is early. It is copied, to be undone.
        self._most_early_updates = 0
        self._copied_updates = 0
        # With several wrappers, any update may prove early until every optimizer has run.
        self._yet_to_run = set(state.optimizers if len(state.wrappers) > 1 else ())

    def attach(self) -> None:
        for adapter in self._adapters:
            adapter.set_supervisor(self)
        optimizers = self._state.optimizers
        self._hooks = [o.register_step_post_hook(self._on_update) for o in optimizers]
        if self._snapshots is not None and not self._state.is_sharded:
            self._hooks += [o.register_step_pre_hook(self._before_update) for o in optimizers]

    def detach(self) -> None:
        for adapter in self._adapters:
            adapter.set_supervisor(None)
        for hook in self._hooks:
            hook.remove()

    def take_snapshot(self, is_after_step: bool = False) -> None:
        if self._snapshots is not None:
            self._snapshots.take(self.has_gradients and not self._state.is_sharded, is_after_step)
        self._had_gradients = self.has_gradients

    def restore_snapshot(self) -> None:
        if self._snapshots is not None:
            self._snapshots.restore()
        self.has_gradients = self._had_gradients

    def open(self, weight: int | None) -> None:
        """``weight`` is this rank's share, or None if all ranks' shares are equal."""
        self.is_open, self._weight = True, weight
        self.has_trained = self._is_cancelled = self._is_averaging = False
        self._updates = self._copied_updates = 0
        self._versions = [p._version for p in self._witness]
        for adapter in self._adapters:
            adapter.was_last_call_local = False
        if not self._members.is_intact():
            self.on_interruption()

    def has_succeeded(self) -> bool:
        """Whether the open pass has averaged gradients that count."""
        return self.is_open and self.has_trained and not (self._is_cancelled or self._is_averaging)

    def close(self) -> Outcome:
        """Collective. The loop has come round."""
        for adapter in self._adapters:
            if adapter.was_last_call_local and not (self._updates or self._is_cancelled):
                # The next batch may be shared otherwise, and a lost rank's part would be gone.
                adapter.reducer.reduce_now()
        self.is_open = False
        if self._is_cancelled:
            return self._undo()
        if self._is_averaging and not self._members.is_intact():
            return Outcome.SPOILT
        self._earlier_updates = self._updates
        if not self._state.optimizers and self._has_updated():
            self.has_gradients = False
        return Outcome.FINISHED

    def abandon(self) -> Outcome:
        """An exception has ended the pass."""
        self.is_open = False
        if self._is_cancelled or self._can_undo():
            return self._undo()
        is_whole = self._updates >= self._earlier_updates and not self._is_averaging
        if is_whole and self._snapshots is not None and self._snapshots.has_all_moved_on():
            return Outcome.FINISHED
        return Outcome.SPOILT

    def _undo(self) -> Outcome:
        can_restore = self._snapshots is not None and self._snapshots.can_restore()
        self.restore_snapshot()
        return Outcome.UNDONE if can_restore else Outcome.SPOILT

    def _has_updated(self) -> bool:
        return self._updates > 0 or bool(self._changed_witnesses())

    def _changed_witnesses(self) -> list[torch.Tensor]:
        pairs = zip(self._witness, self._versions, strict=True)
        return [param for param, version in pairs if param._version != version]

    def _can_undo(self) -> bool:
        """Whether each update of the open pass so far was copied first."""
        if self._snapshots is None or not self._copied_updates:
            return not self._has_updated()
        is_known = all(map(self._snapshots.has_copy_of, self._changed_witnesses()))
        return is_known and self._updates <= self._copied_updates

    def on_interruption(self) -> None:
        """After an update that was not copied, it is too late to cancel the pass."""
        if self.is_open and self._snapshots and not self._is_cancelled and self._can_undo():
            self._is_cancelled = True
            self._snapshots.prepare_to_restore()
        if self.is_open and self._is_cancelled:
            self._clear_gradients()

    def _clear_gradients(self) -> None:
        for param in self._state.params():
            param.grad = None

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._yet_to_run.discard(optimizer)
        may_be_early = self._updates < self._most_early_updates or self._yet_to_run
        if may_be_early and self.is_open and self._snapshots and not self._is_cancelled:
            self._snapshots.copy_before_update(optimizer)
            self._copied_updates += 1

    def _on_update(self, *_: object) -> None:
        self._updates += 1
        self.has_gradients = False

    def before_step(self, adapter: ReducerAdapter) -> None:
        if not self.is_open:
            return
        self.has_trained = self._is_averaging = True
        if self._updates > self._most_early_updates:
            self._most_early_updates = self._updates
        if self._weight == 0 or (self._weight is not None and not adapter.has_users_weight):
            adapter.reducer.set_weight(self._weight)

    def after_step(self, adapter: ReducerAdapter) -> None:
        if not self.is_open:
            return
        self.has_gradients = True
        if self._is_cancelled:
            self._clear_gradients()
        elif self._snapshots is not None and self._devices and self._members.is_intact():
            # Until its device has the mean, a rank must not queue an update of its parameters.
            for device in self._devices:
                self._members.peers().await_device(device)
        self._is_averaging = not self._members.is_intact()

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        return [d for d in {param.device for param in self._state.params()} if d.type != "cpu"]

    def free_devices(self) -> None:
        for device in self._devices:
            self._members.free_device(device)
