"""Decides which rank owns which elements of each parameter. It depends on sizes alone."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# No rank ends up more than one grain above another, so a grain is at most this much of a share.
_TOLERANCE = 0.04
# Small enough that every bucket, and every subset of the model, is spread evenly too.
_LARGEST_GRAIN_BYTES = 64 << 10


class Piece(NamedTuple):
    """Elements of a parameter, counted in the order they lie in memory."""

    owner: int
    start: int
    length: int


class Size(NamedTuple):
    elements: int
    width: int  # of an element, in bytes
    may_split: bool


class Ledger:
    """What each rank has been given so far. Nothing that it has dealt ever moves."""

    def __init__(self, ranks: int) -> None:
        self._loads = [(0, rank) for rank in range(ranks)]  # a heap
        self._total = 0

    def deal(self, sizes: Sequence[Size]) -> list[tuple[Piece, ...]]:
        """Each tensor's pieces, in rank order, at most one for a rank."""
        self._total += sum(size.elements * size.width for size in sizes)
        grain = min(_TOLERANCE * self._total / len(self._loads), _LARGEST_GRAIN_BYTES)
        # Whole tensors go first, largest first, so that the rest can even things out.
        order = sorted(
            range(len(sizes)),
            key=lambda i: (sizes[i].may_split, -sizes[i].elements * sizes[i].width),
        )
        dealt = {index: self._deal_one(sizes[index], grain) for index in order}
        return [dealt[index] for index in range(len(sizes))]

    def _deal_one(self, size: Size, grain: float) -> tuple[Piece, ...]:
        most_elements = max(1, int(grain // size.width))
        wanted = -(-size.elements // most_elements) if size.may_split else 1
        count = max(1, min(wanted, len(self._loads)))
        shortest, longer = divmod(size.elements, count)
        lengths = {}
        for place, (load, rank) in enumerate([heapq.heappop(self._loads) for _ in range(count)]):
            lengths[rank] = shortest + (place < longer)
            heapq.heappush(self._loads, (load + lengths[rank] * size.width, rank))
        pieces, start = [], 0
        for rank, length in sorted(lengths.items()):
            pieces.append(Piece(rank, start, length))
            start += length
        return tuple(pieces)
