"""Decides which rank owns which elements of each parameter. It depends on sizes alone."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# No rank ends up more than one unit above another. A unit is at most this much of a rank's total.
_TOLERANCE = 0.04
# Small enough that every bucket, and every subset of the model, is spread evenly too.
_LARGEST_UNIT_BYTES = 64 << 10


class ShardRange(NamedTuple):
    """Elements of a parameter, counted in the order they lie in memory."""

    owner: int
    start: int
    length: int


class Size(NamedTuple):
    elements: int
    width: int  # of an element, in bytes
    may_split: bool


class Partitioner:
    """What each rank has been given so far. An assignment never changes."""

    def __init__(self, ranks: int) -> None:
        self._loads = [(0, rank) for rank in range(ranks)]  # a heap
        self._total = 0

    def assign(self, sizes: Sequence[Size]) -> list[tuple[ShardRange, ...]]:
        """Each tensor's ranges, in rank order, at most one for a rank."""
        self._total += sum(size.elements * size.width for size in sizes)
        unit = min(_TOLERANCE * self._total / len(self._loads), _LARGEST_UNIT_BYTES)
        # Whole tensors go first, largest first, so that the rest can even things out.
        order = sorted(
            range(len(sizes)),
            key=lambda i: (sizes[i].may_split, -sizes[i].elements * sizes[i].width),
        )
        assigned = {index: self._assign_one(sizes[index], unit) for index in order}
        return [assigned[index] for index in range(len(sizes))]

    def _assign_one(self, size: Size, unit: float) -> tuple[ShardRange, ...]:
        most_elements = max(1, int(unit // size.width))
        wanted = -(-size.elements // most_elements) if size.may_split else 1
        count = max(1, min(wanted, len(self._loads)))
        shortest, longer = divmod(size.elements, count)
        lengths = {}
        for place, (load, rank) in enumerate([heapq.heappop(self._loads) for _ in range(count)]):
            lengths[rank] = shortest + (place < longer)
            heapq.heappush(self._loads, (load + lengths[rank] * size.width, rank))
        ranges, start = [], 0
        for rank, length in sorted(lengths.items()):
            ranges.append(ShardRange(rank, start, length))
            start += length
        return tuple(ranges)
