"""Stops an optimizer that keeps stepping a wrapped model on gradients that nothing averages.

Every other check runs in a step, over the reducer's own list, and so is blind when no step runs or
the list is wrong. This one starts from the optimizer and the module. A gradient that the reducer
has not averaged is only a suspicion, which a ``DivergenceProbe`` then settles.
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
from instep._comm import groups
from instep._comm.bootstrap import Bootstrap
from instep._ddp.divergence_probe import FEW_STEPS, STEPS, DivergenceProbe
from instep._ddp.tracker import ModuleTracker, Named
from instep._logger import Logger, list_names, raise_logged, record

_SWITCH = "INSTEP_WARN_UNAVERAGED"
_CAUSES = {
    None: "the loop calls the module itself, and not the wrapper around it",
    "local": "the last backward before each step is under no_sync()",
    "synced": (
        "the gradient came from ddp.module, or from autograd.grad and not from backward(), as in\n"
        "a zero-bubble pipeline schedule"
    ),
}
_checks: list[weakref.ref[UnaveragedCheck]] = []
_updates = 0


@dataclasses.dataclass
class _Overlap:
    """What one optimizer steps of one wrapper's parameters."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    key: tuple[int, ...] = ()
    params: Named = dataclasses.field(default_factory=list)
    unfollowed: Named = dataclasses.field(default_factory=list)
    updates: int = 0  # the optimizer's steps
    steps: int = 0  # the reducer's, when the optimizer last stepped
    # The gradients then and their versions, if no step had come before that either.
    stamps: dict[str, tuple[weakref.ref[torch.Tensor], int]] | None = None


class UnaveragedCheck:
    """One for each wrapper. ``wrapped`` lists the parameters that it should average."""

    def __init__(
        self,
        reducer: _C.Reducer,
        options: _C.ReducerOptions,
        tracker: ModuleTracker,
        wrapped: Callable[[], Named],
        log: Logger,
    ) -> None:
        self.last_call: str | None = None  # on the wrapper: a key of _CAUSES
        self._reducer = reducer
        self._options = options
        self._tracker = tracker
        self._wrapped = wrapped
        self._log = log
        self._overlaps: dict[int, _Overlap] = {}
        self._probe: DivergenceProbe | None = None
        self._reference = weakref.ref(self, _forget)
        _checks.append(self._reference)
        _watch_optimizers()

    def set_bootstrap(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap

    def stop(self) -> None:
        _forget(self._reference)
        if self._probe is not None:
            self._probe.close()

    def after_step_of(self, optimizer: torch.optim.Optimizer) -> None:
        overlap = self._overlap_with(optimizer)
        if not overlap.params:
            return
        overlap.updates += 1
        steps, has_local_gradients = self._reducer.averaging_state()
        has_synced = steps != overlap.steps
        candidates = overlap.unfollowed
        if has_local_gradients:
            local = {id(self._tracker.params[index]) for index in self._reducer.dirty_params()}
            candidates = candidates + [item for item in overlap.params if id(item[1]) in local]
        if has_synced:
            overlap.steps, overlap.stamps = steps, None
        else:
            candidates = candidates + _changed_gradients(overlap)
        if candidates:
            if self.last_call == "local" and not has_local_gradients:
                self.last_call = "synced"  # no backward made them, so no_sync() is no cause
            self._suspect(optimizer, overlap, candidates, has_synced)
        probe = self._probe
        if (
            probe is not None
            and probe.optimizer() is optimizer
            and probe.steps in (FEW_STEPS, STEPS)
        ):
            self._compare(probe)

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

    def _suspect(
        self, optimizer: torch.optim.Optimizer, overlap: _Overlap, params: Named, has_synced: bool
    ) -> None:
        is_local_step = self.last_call == "local" and not has_synced
        if self._probe is not None and self._probe.optimizer() and not is_local_step:
            return
        with_gradient = {name: param for name, param in params if param.grad is not None}
        first = next((p for p in with_gradient.values() if _is_nonzero(p.grad)), None)
        if first is None:
            return
        others = (check for reference in _checks if (check := reference()) and check is not self)
        if is_local_step or os.environ.get(_SWITCH, "").strip() == "0":
            self._options.is_strict = False  # the script asks for replicas that differ
            self._reducer.set_options(self._options)
            self.stop()
        elif _is_averaged_by(others, first):
            self.stop()
        else:
            self._probe = DivergenceProbe(optimizer, [*with_gradient.items()], overlap.updates)

    def _compare(self, probe: DivergenceProbe) -> None:
        """Warns after a few steps, so that even a short job hears of it, and raises after more."""
        bootstrap, is_last = self._bootstrap, probe.steps == STEPS
        if bootstrap.store is None:  # under init_sync=False, which lets replicas differ anyway
            return self.stop()
        names = probe.compare(bootstrap.store, groups.resolve(bootstrap.group, self._log).size())
        if names:
            message = (
                f"an optimizer keeps stepping {list_names(names)} on gradients that are never "
                f"averaged,\nand the replicas have been apart for {probe.steps} steps. Probably "
                f"{_CAUSES[self.last_call]}.\nIf they are meant to differ, put those steps under "
                "no_sync(), or the parameters on the module's\nignore list, or set INSTEP_STRICT=0."
            )
            if is_last and self._options.is_strict:
                raise_logged(self._log, _C.MismatchError(message), "unaveraged", names=names)
            record(self._log, "warning", message, {"cause": "unaveraged", "names": names})
        if (is_last and names is not None) or (names and not self._options.is_strict):
            self.stop()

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


def updates_of_process() -> int:
    """How many steps optimizers have made since the first wrapper."""
    return _updates


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    global _updates
    _updates += 1
    for reference in tuple(_checks):
        if (check := reference()) is not None:
            check.after_step_of(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    # After the step, since its closure may be what runs backward.
    register_optimizer_step_post_hook(_after_step)
