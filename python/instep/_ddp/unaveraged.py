"""Warns when an optimizer steps a wrapped model on a gradient that was never averaged.

Every other check runs in a step, over the reducer's own list, and so is blind when no step runs or
the list is wrong. This one starts from the optimizer and the module. It communicates nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep import _C
from instep._ddp.tracker import ModuleTracker, Named
from instep._logger import Logger, list_names, raise_logged, record

_SWITCH = "INSTEP_WARN_UNAVERAGED"
_CAUSES = {
    None: "the loop calls the module itself, and not the wrapper around it",
    "local": "the last backward, or every backward, was under no_sync()",
    "synced": (
        "the gradient came from ddp.module, or from autograd.grad and not from backward(), as in\n"
        "a zero-bubble pipeline schedule"
    ),
}
_checks: list[weakref.ref[UnaveragedCheck]] = []


@dataclasses.dataclass
class _Overlap:
    """What one optimizer steps of one wrapper's parameters."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    key: tuple[int, ...] = ()
    params: Named = dataclasses.field(default_factory=list)
    unfollowed: Named = dataclasses.field(default_factory=list)
    steps: int = 0  # the reducer's, when the optimizer last stepped
    # The gradients then and their versions, if no step had come before that either.
    stamps: dict[str, tuple[weakref.ref[torch.Tensor], int]] | None = None


class UnaveragedCheck:
    """One for each wrapper. ``wrapped`` lists the parameters that it should average."""

    def __init__(
        self, reducer: _C.Reducer, tracker: ModuleTracker, wrapped: Callable[[], Named], log: Logger
    ) -> None:
        self.last_call: str | None = None  # on the wrapper: a key of _CAUSES
        self.is_strict = False
        self._reducer = reducer
        self._tracker = tracker
        self._wrapped = wrapped
        self._log = log
        self._overlaps: dict[int, _Overlap] = {}
        self._reference = weakref.ref(self, _forget)
        _checks.append(self._reference)
        _watch_optimizers()

    def stop(self) -> None:
        _forget(self._reference)

    def after_step_of(self, optimizer: torch.optim.Optimizer) -> None:
        overlap = self._overlap_with(optimizer)
        if not overlap.params:
            return
        steps, has_local_gradients = self._reducer.averaging_state()
        candidates = overlap.unfollowed
        if has_local_gradients:
            local = {id(self._tracker.params[index]) for index in self._reducer.dirty_params()}
            candidates = candidates + [item for item in overlap.params if id(item[1]) in local]
        if steps == overlap.steps:
            candidates = candidates + _changed_gradients(overlap)
        else:
            overlap.steps, overlap.stamps = steps, None
        if candidates:
            self._report(candidates)

    def _overlap_with(self, optimizer: torch.optim.Optimizer) -> _Overlap:
        overlap = self._overlaps.get(id(optimizer))
        if overlap is None or overlap.optimizer() is not optimizer:
            self._overlaps = {k: v for k, v in self._overlaps.items() if v.optimizer() is not None}
            overlap = self._overlaps[id(optimizer)] = _Overlap(weakref.ref(optimizer))
        key = self._tracker.listings, len(optimizer.param_groups)
        if overlap.key != key:
            stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
            followed = self._tracker.names()
            overlap.key = key
            overlap.params = [item for item in self._wrapped() if id(item[1]) in stepped]
            overlap.unfollowed = [item for item in overlap.params if id(item[1]) not in followed]
        return overlap

    def _report(self, candidates: Named) -> None:
        with_gradient = {name: param for name, param in candidates if param.grad is not None}
        first = next((p for p in with_gradient.values() if _is_nonzero(p.grad)), None)
        if first is None:
            return None
        others = (check for reference in _checks if (check := reference()) and check is not self)
        if os.environ.get(_SWITCH, "").strip() == "0" or _is_averaged_by(others, first):
            return self.stop()
        message = (
            f"an optimizer stepped {list_names(list(with_gradient))} on a gradient that was never "
            f"averaged, so the replicas will differ.\nProbably {_CAUSES[self.last_call]}.\n"
            f"If that is meant, put the parameters on the module's ignore list, or set {_SWITCH}=0."
        )
        if self.is_strict:
            raise_logged(self._log, _C.Error(message), "unaveraged", names=[*with_gradient])
        self.stop()
        record(self._log, "warning", message, {"cause": "unaveraged", "names": [*with_gradient]})

    def has_averaged(self, param: torch.Tensor) -> bool:
        if id(param) not in self._tracker.names():
            return False
        steps, has_local_gradients = self._reducer.averaging_state()
        return steps > 0 and not has_local_gradients


def _is_averaged_by(checks: Iterable[UnaveragedCheck], param: torch.Tensor) -> bool:
    """As when a module has been wrapped again, and its first wrapper is still alive."""
    return any(check.has_averaged(param) for check in checks)


def _changed_gradients(overlap: _Overlap) -> Named:
    """With no step since the optimizer's last. It may only be using the same gradients again."""
    present = [(name, p, grad) for name, p in overlap.params if (grad := p.grad) is not None]
    before = {} if overlap.stamps is None and overlap.steps == 0 else overlap.stamps
    overlap.stamps = {name: (weakref.ref(grad), grad._version) for name, _, grad in present}
    if before is None:
        return []
    return [
        (name, param)
        for name, param, grad in present
        if name not in before or before[name][0]() is not grad or before[name][1] != grad._version
    ]


def _is_nonzero(gradient: Any) -> bool:
    """A subclass, such as a sharded gradient, may not be readable."""
    return type(gradient) is not torch.Tensor or gradient.is_sparse or bool(gradient.any())


def _forget(reference: weakref.ref[UnaveragedCheck]) -> None:
    _checks[:] = [other for other in _checks if other is not reference]


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    for reference in tuple(_checks):
        if (check := reference()) is not None:
            check.after_step_of(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    # After the step, since its closure may be what runs backward.
    register_optimizer_step_post_hook(_after_step)
