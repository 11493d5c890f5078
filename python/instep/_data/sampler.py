"""Batches that do not depend on the number of ranks."""

from __future__ import annotations

import collections
import dataclasses
import operator
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from instep._comm import groups
from instep._compat.data_loader import follow_deliveries
from instep._data import order
from instep._data.epoch import Epoch, Portion
from instep._data.seeding import SeededIndices, note_loading
from instep._data.shares import Sharing
from instep._data.weighting import WeightingWithoutRun
from instep._logger import Logger
from instep._state.generators import Bases, number_for
from instep._tensors import to_bytes


class Pass(NamedTuple):
    """What a ``Run`` asks of the sampler's next pass."""

    bases: Bases  # for the workers' generators
    sharing: Sharing
    fills_empty_shares: bool  # with a sample of another rank's


@dataclasses.dataclass
class Passes:
    """Where a sampler's next pass starts, and how far its newest has come."""

    start: int = 0  # the samples that the next one skips
    asked: Pass | None = None  # of the next one
    seen: int = 0  # after the batches that the loop has got
    placed: tuple[int, int] = (0, 0)  # the epoch and the samples seen, which reading does not move
    count: int = 0  # so that an older pass can tell that it is

    def begin(self) -> tuple[int, Pass | None]:
        first, asked, self.start, self.asked = self.start, self.asked, 0, None
        self.count, self.seen = self.count + 1, first
        return first, asked


class GlobalBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that cuts each epoch into global batches, and yields this rank's shares.

    ``batch_size`` counts the samples of all ranks together. Every sample is in exactly one share,
    unless ``drop_last`` leaves out a short last batch. A rank whose share of a batch is empty gets
    nothing for it. ``len()`` counts the global batches, and so is the same on every rank.

    With ``micro_batch_size``, a share comes as micro-batches that do not depend on the number of
    ranks. With ``weights``, an epoch is ``len(dataset)`` draws with replacement.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        process_group: dist.ProcessGroup | None = None,
        micro_batch_size: int | None = None,
        weights: Sequence[float] | torch.Tensor | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            kind = type(dataset).__name__
            raise TypeError(
                f"dataset must have a length and be read by index, and a {kind} is not."
            )
        self.dataset: Sized = dataset
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.shuffle = bool(shuffle)
        self.seed = whole_number("seed", seed)
        self.drop_last = bool(drop_last)
        self.process_group = process_group and groups.resolve(process_group, Logger())
        self.micro_batch_size = micro_batch_size
        if micro_batch_size is not None:
            self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size, least=1)
        self.epoch = 0
        self._totals = None if weights is None else _totals_of(weights, len(dataset))
        self._order_kind = order.KEYED
        self._passes = Passes()

    def __len__(self) -> int:
        return epoch_of(self).steps_after(0)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a loader may ask for an iterator that it never uses.
        passes, epoch, (rank, size) = self._passes, epoch_of(self), place_of(self)
        first, asked = passes.begin()
        this, group = passes.count, self.process_group or dist.group.WORLD
        sharing = asked.sharing if asked else Sharing(size, self.micro_batch_size)
        fills = asked is not None and asked.fills_empty_shares
        if not (fills or epoch.has_portions(first, sharing, rank)):
            passes.seen = epoch.end(first)
        is_weighted = asked is None and group is not None and self.micro_batch_size is None
        weighting = WeightingWithoutRun(group) if group and is_weighted else None
        on_the_way: collections.deque[Portion] = collections.deque()

        def deliver() -> None:
            portion = on_the_way.popleft()
            if passes.count == this:
                passes.seen = portion.seen
            if weighting is not None:
                weighting.set(portion.share)

        close = weighting.close if weighting else bool
        has_workers = follow_deliveries(sys._getframe(1), deliver, close)
        number = number_for("samples", self.epoch)
        try:
            for portion in epoch.portions(order_of(self, self.epoch), first, sharing, rank, fills):
                on_the_way.append(portion)
                indices = portion.indices
                if not has_workers:
                    deliver()
                    note_loading(indices)
                elif asked is not None:
                    indices = SeededIndices(indices)
                    indices.bases, indices.number = asked.bases, number + portion.start
                yield indices
        finally:
            if not has_workers:
                close()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A position that was loaded holds if it is in this epoch."""
        epoch = whole_number("epoch", epoch, least=0)
        move(self, epoch, self._passes.start if epoch == self.epoch else 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loop has got. It suits any number of ranks."""
        return {**settings_of(self), "epoch": self.epoch, "seen": self._passes.seen}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next pass starts at that position."""
        needed = ("samples", "batch_size", "shuffle", "seed", "drop_last", "epoch", "seen")
        if missing := sorted(set(needed) - set(state_dict)):
            raise ValueError(
                f"this is no GlobalBatchSampler's state: it lacks {', '.join(missing)}."
            )
        adopt(self, state_dict, "batch_size")
        epoch, seen = (whole_number(name, state_dict[name], least=0) for name in ("epoch", "seen"))
        move(self, epoch, seen)


def _totals_of(weights: Sequence[float] | torch.Tensor, length: int) -> torch.Tensor:
    values = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if values.shape != (length,):
        raise ValueError(f"weights has the shape {list(values.shape)}, for {length} samples.")
    totals = values.cumsum(0)
    if not (length and values.min() >= 0 and 0 < totals[-1] < torch.inf):
        raise ValueError("weights must be finite and not negative, and not all zero.")
    return totals


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


# For Run. They are not methods, since the sampler's methods are public.


def settings_of(sampler: GlobalBatchSampler) -> dict[str, Any]:
    """All that decides the global batches."""
    names = ("batch_size", "shuffle", "seed", "drop_last")
    settings = {"samples": len(sampler.dataset), **{name: getattr(sampler, name) for name in names}}
    if sampler._totals is not None:
        settings["weights"] = f"CRC {zlib.crc32(to_bytes(sampler._totals))}"
    return settings | {"order": sampler._order_kind}


def adopt(sampler: GlobalBatchSampler, saved: Mapping[str, Any], *also: str) -> None:
    """Raises ValueError unless a position under the saved settings is one under the sampler's."""
    own = settings_of(sampler)
    for name in ("samples", *also, "shuffle", "seed", "drop_last", "weights"):
        if saved.get(name) != own.get(name):
            raise ValueError(
                f"the sampler has {name}={own.get(name)}, but its state was saved with "
                f"{name}={saved.get(name)}."
            )
    if (kind := saved.get("order", order.TABLE)) not in (order.TABLE, order.KEYED):
        raise ValueError(f"its order of samples is number {kind}, which a later instep wrote.")
    sampler._order_kind = kind


def epoch_of(sampler: GlobalBatchSampler) -> Epoch:
    return Epoch(len(sampler.dataset), sampler.batch_size, sampler.drop_last)


def order_of(sampler: GlobalBatchSampler, epoch: int) -> order.Order:
    seed = sampler.seed if sampler.shuffle or sampler._totals is not None else None
    return order.Order(len(sampler.dataset), seed, epoch, sampler._order_kind, sampler._totals)


def place_of(sampler: GlobalBatchSampler) -> tuple[int, int]:
    """The rank and the number of ranks, now."""
    group = sampler.process_group or dist.group.WORLD
    return (0, 1) if group is None else (group.rank(), group.size())


def move(sampler: GlobalBatchSampler, epoch: int, seen: int, asked: Pass | None = None) -> None:
    sampler.epoch, passes = epoch, sampler._passes
    passes.start = passes.seen = seen
    passes.placed, passes.asked, passes.count = (epoch, seen), asked, passes.count + 1
