"""Batches that do not depend on the number of ranks."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from instep._comm import groups
from instep._compat.data_loader import delivered_by
from instep._data.workers import SeededIndices
from instep._logger import Logger
from instep._state.generators import Bases, number_for


def share_of(samples: int, rank: int, size: int) -> slice:
    """A rank's part of a global batch. Lower ranks get what does not divide."""
    each, extra = divmod(samples, size)
    begin = rank * each + min(rank, extra)
    return slice(begin, begin + each + (rank < extra))


class GlobalBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that cuts each epoch into global batches, and yields this rank's shares.

    ``batch_size`` counts the samples of all ranks together. Every sample is in exactly one share,
    unless ``drop_last`` leaves out a short last batch. A rank whose share of a batch is empty gets
    nothing for it. ``len()`` counts the global batches, and so is the same on every rank.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        process_group: dist.ProcessGroup | None = None,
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
        self.epoch = 0
        self._start = 0  # the samples that the next pass skips
        self._seen: Callable[[], int] = int
        self._placed = (0, 0)  # the epoch and the samples seen, which reading does not move
        self._passes = 0
        self._bases: Bases | None = None  # during a Run

    def __len__(self) -> int:
        return -(-end_of_epoch(self) // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a loader may ask for an iterator that it never uses.
        delivered = delivered_by(sys._getframe(1))
        first, self._start = self._start, 0
        (rank, size), end, width = place_of(self), end_of_epoch(self, first), self.batch_size
        bases, order, yielded = self._bases, self._order(self.epoch), 0
        first_number = number_for("samples", self.epoch)
        self._passes += 1

        def seen() -> int:
            batches = delivered() if delivered else yielded
            # The rank's own batches may end before the epoch's do.
            is_over = has_ended and batches == yielded
            return end if is_over else min(first + batches * width, end)

        has_ended, self._seen = False, seen
        for begin in range(first, end, width):
            batch = order[begin : min(begin + width, end)]
            mine = share_of(len(batch), rank, size)
            share = batch[mine].tolist()
            if bases is not None:
                share = share or batch[:1].tolist()
            if bases is not None and delivered:
                share = SeededIndices(share)
                share.bases, share.number = bases, first_number + begin + mine.start
            if share:
                yielded += 1
                yield share
        has_ended = True

    def _order(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(len(self.dataset), device="cpu")
        generator = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        return torch.randperm(len(self.dataset), generator=generator, device="cpu")

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A position that was loaded holds if it is in this epoch."""
        epoch = whole_number("epoch", epoch, least=0)
        self._move(epoch, self._start if epoch == self.epoch else 0)

    def _move(self, epoch: int, seen: int) -> None:
        self.epoch, self._start, self._seen = epoch, seen, functools.partial(int, seen)
        self._placed = epoch, seen

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loop has got. It suits any number of ranks."""
        return {**settings_of(self), "epoch": self.epoch, "seen": self._seen()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next pass starts at that position."""
        settings = settings_of(self)
        if missing := sorted({*settings, "epoch", "seen"} - set(state_dict)):
            raise ValueError(
                f"this is no GlobalBatchSampler's state: it lacks {', '.join(missing)}."
            )
        for name, value in settings.items():
            if state_dict[name] != value:
                raise ValueError(
                    f"the sampler has {name}={value}, but its state was saved with "
                    f"{name}={state_dict[name]}."
                )
        epoch, seen = (whole_number(name, state_dict[name], least=0) for name in ("epoch", "seen"))
        self._move(epoch, seen)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": functools.partial(int, self._seen())}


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
    return {"samples": len(sampler.dataset), **{name: getattr(sampler, name) for name in names}}


def end_of_epoch(sampler: GlobalBatchSampler, seen: int = 0) -> int:
    """The samples seen after the last batch, for a pass that begins after ``seen``."""
    samples = len(sampler.dataset)
    return samples - (samples - seen) % sampler.batch_size * sampler.drop_last


def place_of(sampler: GlobalBatchSampler) -> tuple[int, int]:
    """The rank and the number of ranks, now."""
    group = sampler.process_group or dist.group.WORLD
    return (0, 1) if group is None else (group.rank(), group.size())


def move(sampler: GlobalBatchSampler, epoch: int, seen: int, bases: Bases | None) -> None:
    """With ``bases``, workers are seeded, and an empty share gets a sample of another rank's."""
    sampler._move(epoch, seen)
    sampler._bases = bases
