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
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep import _C
from instep._comm import groups
from instep._ddp.adapter import ReducerAdapter
from instep._ddp.divergence_probe import FEW_STEPS, STEPS, DivergenceProbe
from instep._ddp.tracker import Named
from instep._logger import list_names, raise_logged, record

_SWITCH = "INSTEP_WARN_UNAVERAGED"
# By whether the wrapper's last call synchronised. None if there has been no call.
_CAUSES = {
    None: "the loop calls the module itself, and not the wrapper around it",
    False: "the last backward before each step is under no_sync()",
    True: (
        "the gradient came from ddp.module, or from autograd.grad and not from backward(), as in\n"
        "a zero-bubble pipeline schedule"
    ),
}
_checks: dict[weakref.ref[ReducerAdapter], UnaveragedCheck] = {}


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
    """One for each wrapper. It is handed the wrapper's adapter, and so does not keep that alive."""

    def __init__(self) -> None:
        self._overlaps: dict[int, _Overlap] = {}
        self._probe: DivergenceProbe | None = None

    def after_step_of(self, optimizer: torch.optim.Optimizer, adapter: ReducerAdapter) -> None:
        overlap = self._overlap_with(optimizer, adapter)
        if not overlap.params:
            return
        overlap.updates += 1
        steps, has_local_gradients = adapter.reducer.averaging_state()
        has_synced = steps != overlap.steps
        candidates, synced = overlap.unfollowed, adapter.last_call_synced
        if has_local_gradients:
            local = {id(adapter.tracker.params[index]) for index in adapter.reducer.dirty_params()}
            candidates = candidates + [item for item in overlap.params if id(item[1]) in local]
        elif synced is False:
            synced = True  # no backward made the gradients, so no_sync() is no cause
        if has_synced:
            overlap.steps, overlap.stamps = steps, None
        else:
            candidates = candidates + _changed_gradients(overlap)
        if candidates:
            is_local_step = synced is False and not has_synced
            self._start_probe(optimizer, adapter, candidates, overlap.updates, is_local_step)
        probe = self._probe
        if (
            probe is not None
            and probe.optimizer() is optimizer
            and probe.steps in (FEW_STEPS, STEPS)
        ):
            self._compare(probe, adapter, _CAUSES[synced])

    def _overlap_with(self, optimizer: torch.optim.Optimizer, adapter: ReducerAdapter) -> _Overlap:
        overlap = self._overlaps.get(id(optimizer))
        if overlap is None or overlap.optimizer() is not optimizer:
            self._overlaps = {k: v for k, v in self._overlaps.items() if v.optimizer() is not None}
            overlap = self._overlaps[id(optimizer)] = _Overlap(weakref.ref(optimizer))
        key = adapter.tracker.listings, len(optimizer.param_groups)
        if overlap.key != key:
            stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
            followed = adapter.tracker.names()
            overlap.key = key
            overlap.params = [item for item in adapter.wrapped_params() if id(item[1]) in stepped]
            overlap.unfollowed = [item for item in overlap.params if id(item[1]) not in followed]
        return overlap

    def _start_probe(
        self,
        optimizer: torch.optim.Optimizer,
        adapter: ReducerAdapter,
        params: Named,
        updates: int,
        is_local_step: bool,
    ) -> None:
        if self._probe is not None and self._probe.optimizer() and not is_local_step:
            return
        with_gradient = {name: param for name, param in params if param.grad is not None}
        first = next((p for p in with_gradient.values() if _is_nonzero(p.grad)), None)
        if first is None:
            return
        others = (other for reference in list(_checks) if (other := reference()))
        if is_local_step or os.environ.get(_SWITCH, "").strip() == "0":
            adapter.let_replicas_differ()
            self._stop(adapter)
        elif any(_has_averaged(other, first) for other in others if other is not adapter):
            self._stop(adapter)
        else:
            self._probe = DivergenceProbe(optimizer, [*with_gradient.items()], updates)

    def _compare(self, probe: DivergenceProbe, adapter: ReducerAdapter, cause: str) -> None:
        """Warns after a few steps, so that even a short job hears of it, and raises after more."""
        bootstrap, log, is_strict = adapter.bootstrap, adapter.log, adapter.options.is_strict
        if bootstrap.store is None:  # under init_sync=False, which lets replicas differ anyway
            return self._stop(adapter)
        names = probe.compare(bootstrap.store, groups.resolve(bootstrap.group, log).size())
        is_last = probe.steps == STEPS
        if names:
            message = (
                f"an optimizer keeps stepping {list_names(names)} on gradients that are never "
                f"averaged,\nand the replicas have been apart for {probe.steps} steps. Probably "
                f"{cause}.\nIf they are meant to differ, put those steps under "
                "no_sync(), or the parameters on the module's\nignore list, or set INSTEP_STRICT=0."
            )
            if is_last and is_strict:
                raise_logged(log, _C.MismatchError(message), "unaveraged", names=names)
            record(log, "warning", message, {"cause": "unaveraged", "names": names})
        if (is_last and names is not None) or (names and not is_strict):
            self._stop(adapter)

    def _stop(self, adapter: ReducerAdapter) -> None:
        _forget(weakref.ref(adapter))
        if self._probe is not None:
            self._probe.close()


def _has_averaged(adapter: ReducerAdapter, param: torch.Tensor) -> bool:
    """As when a module has been wrapped again, and its first wrapper is still alive."""
    if id(param) not in adapter.tracker.names():
        return False
    steps, has_local_gradients = adapter.reducer.averaging_state()
    return steps > 0 and not has_local_gradients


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


def watch(adapter: ReducerAdapter) -> None:
    """Check every optimizer's steps for this wrapper, until it is dropped."""
    _checks[weakref.ref(adapter, _forget)] = UnaveragedCheck()
    _watch_optimizers()


def _forget(reference: weakref.ref[ReducerAdapter]) -> None:
    _checks.pop(reference, None)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    for reference, check in _checks.copy().items():
        # The compiler's reducer runs no step that could be checked.
        if (adapter := reference()) is not None and adapter.traced is None:
            check.after_step_of(optimizer, adapter)


@functools.cache
def _watch_optimizers() -> None:
    # After the step, since its closure may be what runs backward.
    register_optimizer_step_post_hook(_after_step)
