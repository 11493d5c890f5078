"""Puts back what a failed step has changed before its optimizer ran.

It is taken for every step, so it copies only what is small: buffers, hyperparameters, and the state
of schedulers and scalers. Parameters and optimizer state stay as they are in a step without
gradients. Other large tensors, such as a moving average, are copied only once a step has failed.
The exception is a step in which an optimizer runs before the last backward, as in a GAN.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from instep._compat.scaler import ScalerSnapshot
from instep._run.state import TrainingState

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_ELEMENTS = 4096


class _Large:
    """Stands for a tensor that has not been copied."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version
        self.copy: torch.Tensor | None = None

    def has_changed(self) -> bool:
        return self.copy is None and self.tensor._version != self.version

    def restored(self) -> torch.Tensor:
        if self.copy is not None:
            self.tensor.detach().copy_(self.copy)
        return self.tensor


def _copy(value: Any, large: list[_Large]) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        if _SCALARS.issuperset(map(type, value)):
            return value[:]
        return kind(_copy(item, large) for item in value)
    if kind in (dict, collections.OrderedDict):
        result = value.copy()
        for key, item in value.items():
            if type(item) not in _SCALARS:
                result[key] = _copy(item, large)
        return result
    if kind is _Large:
        return value.restored()
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if value.numel() <= _MOST_ELEMENTS:
        return value.detach().clone()
    large.append(_Large(value))
    return large[-1]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    settings = group.copy()
    del settings["params"]
    for key, value in settings.items():
        if type(value) not in _SCALARS:
            settings[key] = _copy(value, [])
    return settings


def _leaves(value: Any) -> Iterator[object]:
    """Values that can be compared. Objects of other kinds count as unchanged."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, _Large):
        yield value.version, value.tensor.data_ptr()
    elif isinstance(value, torch.Tensor):
        yield repr(value.tolist())
    elif type(value) in _SCALARS:
        yield repr(value)  # which is equal for NaN too


class _BeforeUpdate:
    """A copy of what one optimizer is about to change."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        self.params = {param: param.detach().clone() for param in params if param.requires_grad}
        self._optimizer = optimizer
        self._state = tree_map_only(torch.Tensor, torch.clone, dict(optimizer.state))

    def restore(self) -> None:
        """The copy stays, since the repeated step may fail too."""
        for param, kept in self.params.items():
            param.copy_(kept)
        self._optimizer.state.clear()
        self._optimizer.state.update(tree_map_only(torch.Tensor, torch.clone, self._state))


class Snapshots:
    """Knows where to look, and keeps the last two."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        items = [state.ddp, *state.stateful]
        modules = [item for item in items if isinstance(item, nn.Module)]
        self._scalers = [s for s in items if isinstance(s, torch.amp.GradScaler) and s.is_enabled()]
        known = nn.Module | torch.optim.Optimizer | torch.amp.GradScaler
        self._others = [item for item in items if not isinstance(item, known)]
        self._unwrapped = [list(m.parameters()) for m in modules if m not in state.wrappers]
        self._slots = [
            (part._buffers, name)
            for module in modules
            for part in module.modules()
            for name in part._buffers
            if name not in part._non_persistent_buffers_set
        ]
        self._buffers: list[Any] = []
        self._buffer_copies: list[torch.Tensor] = []
        self._small: list[Any] = []
        self._earlier: list[Any] | None = None
        self.take(with_gradients=False)

    def take(self, with_gradients: bool, is_after_step: bool = False) -> None:
        if is_after_step:
            self._earlier = self._small
        self._updates: dict[torch.optim.Optimizer, _BeforeUpdate] = {}
        self._large: list[_Large] = []
        self._small = self._read_small(self._large)
        self._groups = [
            (group, _settings_of(group))
            for optimizer in self._state.optimizers
            for group in optimizer.param_groups
        ]
        self._scales = [ScalerSnapshot(scaler) for scaler in self._scalers]
        self._gradients = self._read_gradients() if with_gradients else {}
        if self._slots:
            self._copy_buffers()

    def _read_gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        return {p: p.grad.detach().clone() for p in self._state.params() if p.grad is not None}

    def _read_small(self, large: list[_Large]) -> list[Any]:
        small = [_copy(item.state_dict(), large) for item in self._others]
        for params in self._unwrapped:
            small.append(list(map(_Large, params)))
            large += small[-1]
        return small

    @torch.no_grad()
    def _copy_buffers(self) -> None:
        before, self._buffers = self._buffers, [held.get(name) for held, name in self._slots]
        present = [buffer for buffer in self._buffers if buffer is not None]
        is_same = list(map(id, before)) == list(map(id, self._buffers)) and all(
            kept.shape == buffer.shape
            for kept, buffer in zip(self._buffer_copies, present, strict=True)
        )
        if is_same and present:
            torch._foreach_copy_(self._buffer_copies, present)  # few kernels on an accelerator
        else:
            self._buffer_copies = [buffer.clone() for buffer in present]

    def copy_before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._copy_large()
        if optimizer not in self._updates:
            self._updates[optimizer] = _BeforeUpdate(optimizer)

    def has_copy_of(self, param: torch.Tensor) -> bool:
        return any(param in update.params for update in self._updates.values())

    def can_restore(self) -> bool:
        return not any(large.has_changed() for large in self._large)

    def prepare_to_restore(self) -> None:
        """The rest of a failed step is about to run."""
        self._copy_large()
        for scale in self._scales:
            scale.suspend()

    def _copy_large(self) -> None:
        for large in self._large:
            if large.copy is None and not large.has_changed():
                large.copy = large.tensor.detach().clone()

    @torch.no_grad()
    def restore(self) -> None:
        for update in reversed(self._updates.values()):  # two may share a parameter
            update.restore()
        states = _copy(self._small, [])
        for item, state in zip(self._others, states, strict=False):  # the rest are the modules'
            item.load_state_dict(state)
        for group, kept in self._groups:
            for key, value in kept.items():
                if isinstance(value, torch.Tensor):
                    group[key].copy_(value)
                else:
                    group[key] = value
        for scale in self._scales:
            scale.restore()
        copies = iter(self._buffer_copies)
        for (held, name), buffer in zip(self._slots, self._buffers, strict=True):
            held[name] = buffer if buffer is None else _overwrite(buffer, next(copies))
        for param in self._state.params():
            kept_gradient = self._gradients.get(param)
            param.grad = None if kept_gradient is None else kept_gradient.clone()

    def has_all_moved_on(self) -> bool:
        """Whether each object that the step before changed, or any in a first step, has changed."""
        now = self._read_small([])
        for number, (kept, current) in enumerate(zip(self._small, now, strict=True)):
            before = list(_leaves(kept))
            is_due = self._earlier is None or list(_leaves(self._earlier[number])) != before
            if is_due and list(_leaves(current)) == before:
                return False
        return not any(scale.is_in_step() for scale in self._scales)


def _overwrite(buffer: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    return (buffer if buffer.shape == kept.shape else buffer.resize_as_(kept)).copy_(kept)
