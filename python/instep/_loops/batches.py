"""What ``run.batches()`` returns, and how a loop that reads ahead of its training is noticed."""

from __future__ import annotations

import dis
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# Packages whose iterators pass each batch straight on.
_TRANSPARENT = ("instep", "tqdm", "rich", "fastprogress", "alive_progress")

READS_AHEAD = (
    "the loop asked run.batches() for a batch ahead of the backward of the one before, as a "
    "prefetcher does. Run counts a step each time that the loop comes round, so a resume would "
    "skip samples.\nLoop over run.batches() itself. The DataLoader's workers and pin_memory read "
    "ahead for you."
)


class Batches:
    """An iterator that tqdm can measure.

    ``prepare_break()`` is called for each item, and its result if a ``for`` is left at that item.
    The generator itself may not hear of that, since a progress bar keeps it alive.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        length: int | None,
        prepare_break: Callable[[], Callable[[], None]],
    ) -> None:
        self._prepare_break = prepare_break
        self._batches = batches
        self._length = length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a stream has no length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        for item in self._batches:
            on_break = self._prepare_break()
            try:
                yield item
            except GeneratorExit:
                on_break()
                raise

    def __next__(self) -> Any:
        return next(self._batches)


class PrefetchCheck:
    """Watches the first passes of a loop, until one runs a backward.

    A pass without one has skipped its batch, or is a prefetcher's filling up.
    """

    def __init__(self, batch: object) -> None:
        tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
        self._first = [weakref.ref(tensor) for tensor, _ in zip(tensors, range(1), strict=False)]
        self._is_plain_loop = True
        self.has_skipped = False

    def note_skip(self, generator: FrameType) -> None:
        self.has_skipped = True
        frame = generator.f_back
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _TRANSPARENT:
            frame = frame.f_back
        is_for = frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
        is_generator = frame and frame.f_code.co_flags & inspect.CO_GENERATOR
        self._is_plain_loop &= bool(is_for and not is_generator)

    def reads_ahead(self) -> bool:
        """At the first backward."""
        is_held = any(first() is not None for first in self._first)
        return self.has_skipped and (is_held or not self._is_plain_loop)
