"""Which rank gets which samples of a global batch. Nothing here communicates."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_GAIN = 1.1  # in speed, for which shares change


class MicroBatch(NamedTuple):
    number: int  # in its step
    start: int
    stop: int


class Sharing(NamedTuple):
    ranks: int
    micro_batch_size: int | None  # None makes each rank's share its one micro-batch
    is_tied: bool = False  # whether every rank must have as many
    counts: tuple[int, ...] | None = None  # of each rank's, in a step that has that many


@functools.lru_cache(maxsize=16)
def deal(samples: int, sharing: Sharing) -> list[list[MicroBatch]]:
    """By rank. Rank 0 has the first, and no micro-batch is empty."""
    ranks, size, is_tied, counts = sharing
    count = ranks if size is None else -(-samples // size)
    if size is None or (is_tied and count % ranks):
        count = -(-count // ranks) * ranks
        each, extra = divmod(samples, count)
        edges = [number * each + min(number, extra) for number in range(count + 1)]
    else:
        edges = [min(number * size, samples) for number in range(count + 1)]
    cut = [MicroBatch(n, *edges[n : n + 2]) for n in range(count) if edges[n] < edges[n + 1]]
    if counts is None or sum(counts) != len(cut):
        return [cut[rank::ranks] for rank in range(ranks)]
    return [cut[sum(counts[:rank]) :][: counts[rank]] for rank in range(ranks)]


def rebalance(counts: Sequence[int], seconds: Sequence[float]) -> tuple[int, ...] | None:
    """Counts that are worth a change, for ranks that take ``seconds`` for a micro-batch."""
    better = [1] * len(counts)  # so that every rank's speed stays known
    ends = [(2 * own, rank) for rank, own in enumerate(seconds)]
    heapq.heapify(ends)
    for _ in range(sum(counts) - len(counts)):
        end, rank = ends[0]
        heapq.heapreplace(ends, (end + seconds[rank], rank))
        better[rank] += 1
    before, after = (
        max(count * own for count, own in zip(option, seconds, strict=True))
        for option in (counts, better)
    )
    return tuple(better) if before > _LEAST_GAIN * after else None
