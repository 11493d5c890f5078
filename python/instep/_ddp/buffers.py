"""Gives every rank the first rank's buffers, through the reducer or through a user's hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from instep import _C
from instep._ddp.interfaces import Wrapper
from instep._ddp.tracker import ModuleTracker, Named


class BufferHook(NamedTuple):
    """It takes the place of the reducer's broadcast."""

    state: object
    function: Callable[[Any, dict[str, torch.Tensor]], Any]
    runs_before_forward: bool


class BufferSync:
    def __init__(self, reducer: _C.Reducer, tracker: ModuleTracker) -> None:
        self.hook: BufferHook | None = None
        self.is_hook_due = False  # at the end of this forward
        # A forward under no_grad has stood in for the broadcast that was due.
        self.has_evaluated = False
        self._reducer = reducer
        self._tracker = tracker
        self._futures: list[Any] = []  # the hook's

    def take_pending(self, ddp: Wrapper, is_forward: bool) -> None:
        """For a call that must not communicate, where torch's forward would broadcast them."""
        if self._tracker.buffers and ddp.forward_sync_buffers:
            self._tracker.update_buffers(ddp.module)
            self._reducer.take_pending_buffers()
        if is_forward:
            ddp.__dict__["require_forward_param_sync"] = False
            self.has_evaluated = True

    def before_forward(self, ddp: Wrapper) -> None:
        if self.hook is None:
            self._reducer.share_buffers(not ddp.require_forward_param_sync)
        elif self.hook.runs_before_forward:
            self.run_hook(self._tracker.buffers)
        else:
            self.is_hook_due = True

    def after_forward(self) -> None:
        self.is_hook_due = False
        self.run_hook(self._tracker.buffers)

    def share(self) -> None:
        """Collective, outside a forward. A hook's work is done only after ``wait``."""
        if self.hook is None:
            self._reducer.share_buffers(False)
        else:
            self.run_hook(self._tracker.buffers)

    def run_hook(self, buffers: Named) -> None:
        assert self.hook is not None
        tensors = tuple(tensor for _, tensor in buffers)
        # Graphs that saved a buffer must stay valid.
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensors):  # type: ignore[attr-defined]
            self._futures += self.hook.function(self.hook.state, dict(buffers)) or ()

    def wait(self) -> None:
        while self._futures:
            self._futures.pop().wait()
