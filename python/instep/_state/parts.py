"""The kinds of object whose state a run keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from instep._compat.scaler import copy_of_scaler
from instep._state.marks import Copy
from instep._state.settings import Slots, slots_of


class Mark:
    """A part's state at one moment."""

    digest = 0  # equal on ranks whose small values are equal
    unread: Sequence[torch.Tensor] = ()  # that it leaves out, and that no wrapper keeps equal

    def check(self, what: str) -> None:
        """Raises ``ChangedError`` unless ``state()`` is still that moment's."""

    def state(self) -> Any:
        raise NotImplementedError


class Part:
    """Any object with ``state_dict`` and ``load_state_dict``."""

    places_tensors = False  # whether loading moves them to the right device

    def __init__(self, item: Any) -> None:
        self.item = item
        self.kind = type(item).__name__
        # Whether a setting that both the script and training have changed is refused.
        self.is_schedule = isinstance(item, torch.optim.lr_scheduler.LRScheduler)

    def state(self) -> Any:
        return self.item.state_dict()

    def fit(self, saved: Any) -> Any:
        """The state as ``load`` takes it. Raises ValueError if it cannot, and changes nothing."""
        return saved

    def load(self, state: Any) -> None:
        self.item.load_state_dict(state)

    def settings(self) -> Slots:
        return slots_of(self.state())

    def settings_in(self, state: Any) -> Slots:
        return slots_of(state)

    def mark(self) -> Mark | Copy:
        return Copy(self.state())


class DictPart(Part):
    """A script's own counters."""

    def state(self) -> Any:
        return self.item

    def fit(self, saved: Any) -> Any:
        if not isinstance(saved, Mapping):
            raise ValueError(f"it has a {type(saved).__name__} where Run was given a dict.")
        return saved

    def load(self, state: Any) -> None:
        self.item.clear()
        self.item.update(state)


class ScalerPart(Part):
    def mark(self) -> Mark:
        return _ScalerMark(self.item)


class _ScalerMark(Mark):
    def __init__(self, scaler: Any) -> None:
        self._copy = copy_of_scaler(scaler)

    def state(self) -> Any:
        return self._copy.state_dict()
