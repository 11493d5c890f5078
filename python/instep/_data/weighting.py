"""Makes the gradient that of the mean over a global batch whose shares are unequal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist

from instep import _C
from instep._collectives import agreement
from instep._comm import groups
from instep._compat import backward
from instep._ddp import registry
from instep._ddp.adapter import ReducerAdapter


class Share(NamedTuple):
    samples: int  # this rank's. With none, it runs another's.
    mean: float  # over the ranks that have any
    is_any_empty: bool


class CollectiveCount:
    """Of the calls on a process group, which all of its ranks make alike."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._backends = groups.counting_backends(group)

    def __call__(self) -> int:
        issued: int = sum(backend._get_sequence_number_for_group() for backend in self._backends)
        return issued + agreement.calls.get(self._group, 0)


class Weighting:
    """For one batch at a time. The script's own ``set_batch_weight`` comes first.

    It weights each rank's finished gradient. But after a collective, a rank's gradient may hold the
    other ranks' losses too, so then it weights the loss.
    """

    def __init__(self, adapters: Sequence[ReducerAdapter], group: dist.ProcessGroup) -> None:
        self._adapters = adapters
        self._collectives = CollectiveCount(group)
        self._share: Share | None = None
        self._weights_loss: bool | None = None  # until the batch's first backward

    def set(self, share: Share | None) -> None:
        """None if the shares are equal, or the batch is done with."""
        if self._share is not None:
            backward.remove_scaler(self._scale)
        self._share = share
        if share is not None:
            backward.add_scaler(self._scale)
            self._before, self._weights_loss = self._collectives(), None

    @contextlib.contextmanager
    def _scale(self, roots: Sequence[Any]) -> Iterator[float]:
        assert self._share is not None
        is_users = any(adapter.has_users_weight for adapter in self._adapters)
        if self._weights_loss is None:  # the same for each backward that is accumulated
            self._weights_loss = self._collectives() != self._before and not is_users
        if self._weights_loss and self._share.is_any_empty and has_collective(roots, "gather"):
            raise _C.Error(
                "this batch has fewer samples than there are ranks, and its loss takes values from "
                "all ranks through a collective.\nPass drop_last=True to the sampler."
            )
        yield self._share.samples / self._share.mean if self._weights_loss and not is_users else 1

    def before_step(self, adapter: ReducerAdapter) -> None:
        if (share := self._share) is not None:
            is_weighted = self._weights_loss or adapter.has_users_weight
            if share.samples == 0 or not is_weighted:
                adapter.reducer.set_weight(share.samples)

    def after_step(self, adapter: ReducerAdapter) -> None:
        pass


def has_collective(roots: Sequence[Any], *words: str) -> bool:
    """Whether their graph has one of instep's, or a function whose name has one of the words."""
    return any(
        function.__module__.startswith("instep._collectives")
        or any(word in function.__name__.lower() for word in words)
        for function in backward.python_nodes(roots)
    )


class WeightingWithoutRun:
    """For one pass over a sampler, and every wrapper on its ranks that no ``Run`` has.

    The pass that has delivered last counts. When it ends, as an evaluation's does in the middle of
    a step, the one before it counts again.
    """

    _current: ClassVar[WeightingWithoutRun | None] = None

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._share: Share | None = None
        self._outer: WeightingWithoutRun | None = None
        self._weighting: Weighting | None = None
        self._adapters: list[ReducerAdapter] = []

    @classmethod
    def suspend(cls) -> WeightingWithoutRun | None:
        """Returns the pass that counted."""
        current, cls._current = cls._current, None
        if current is not None and current._weighting is not None:
            current._weighting.set(None)
            for adapter in current._adapters:
                adapter.set_supervisor(None)
            current._weighting, current._adapters = None, []
        return current

    def set(self, share: Share | None) -> None:
        if self._current is not self:
            self._outer, WeightingWithoutRun._current = self.suspend(), self
        self._share = share
        if self._weighting is None and share is not None:
            self._adapters = [
                wrapper._adapter
                for wrapper in list(registry.wrappers)
                if wrapper._adapter.supervisor is None
                and wrapper._group is not None
                and groups.are_alike(wrapper._group, self._group)
            ]
            if self._adapters:
                self._weighting = Weighting(self._adapters, self._group)
            for adapter in self._adapters:
                adapter.set_supervisor(self._weighting)
        if self._weighting is not None:
            self._weighting.set(share)

    def close(self) -> None:
        outer, self._outer, self._share = self._outer, None, None
        if self._current is self:
            self.suspend()
            if outer is not None and outer._share is not None:
                WeightingWithoutRun._current = outer
                outer.set(outer._share)
