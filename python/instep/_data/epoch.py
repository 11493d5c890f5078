"""An epoch's global batches, and one rank's shares of them. Nothing here has a position."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from instep._data.order import Order
from instep._data.shares import MicroBatch, Sharing, deal
from instep._data.weighting import Share


class Portion(NamedTuple):
    """What a loader makes one batch of."""

    indices: list[int]
    start: int  # its place in the epoch
    seen: int  # the samples of all ranks that have been used once it is
    share: Share | None


class Epoch(NamedTuple):
    samples: int
    batch_size: int
    drop_last: bool

    def end(self, seen: int = 0) -> int:
        """The samples seen after the last batch, for a pass that begins after ``seen``."""
        return self.samples - (self.samples - seen) % self.batch_size * self.drop_last

    def steps_after(self, seen: int) -> int:
        return max(0, -((seen - self.end(seen)) // self.batch_size))

    def batch_after(self, seen: int) -> int:
        """The number of its samples."""
        return min(self.batch_size, self.samples - seen)

    def has_portions(self, seen: int, sharing: Sharing, rank: int) -> bool:
        return bool(deal(max(1, self.batch_after(seen)), sharing)[rank])

    def portions(
        self, order: Order, first: int, sharing: Sharing, rank: int, fills: bool
    ) -> Iterator[Portion]:
        """If it ``fills``, a rank whose share is empty gets a sample of another rank's."""
        end, width = self.end(first), self.batch_size
        last = first + (end - first - 1) // width * width
        has_last = end > first and deal(end - last, sharing)[rank]
        for begin in range(first, end, width):
            count = min(width, end - begin)
            mine = deal(count, sharing)[rank] or [MicroBatch(0, 0, 1)] * fills
            # The rank's own batches may end before the epoch's do.
            after = end if begin + width == last and not has_last else begin + count
            share = share_of(count, rank, sharing.ranks)
            for own in mine:
                indices = order.between(begin + own.start, begin + own.stop)
                seen = after if own is mine[-1] else begin
                yield Portion(indices, begin + own.start, seen, share)


def share_of(samples: int, rank: int, size: int) -> Share | None:
    """None if all ranks' shares of so many samples are equal."""
    each, extra = divmod(samples, size)
    return Share(each + (rank < extra), samples / min(samples, size), not each) if extra else None
