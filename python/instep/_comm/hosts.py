"""Which ranks share a host, and the memory that they share."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from instep import _C
from instep._comm.rendezvous import Gather


class Hosts:
    def __init__(self, rank: int, names: Sequence[object]) -> None:
        """``names`` has each rank's host."""
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        counts: collections.Counter[object] = collections.Counter()
        local_ranks = []
        for name in names:
            local_ranks.append(counts[name])
            counts[name] += 1
        self.rank = rank
        self.names = list(numbers)
        self.host_of = [numbers[name] for name in names]
        self.local_rank = local_ranks[rank]
        self.fewest_ranks = min(counts.values())
        self.on_host = [r for r, name in enumerate(names) if name == names[rank]]
        # The ranks that have this one's local rank, on any host.
        self.across = [r for r, local in enumerate(local_ranks) if local == self.local_rank]

    @classmethod
    def one_each(cls, rank: int, size: int) -> Hosts:
        """For ranks that share no memory, wherever they run."""
        return cls(rank, range(size))

    def share_memory(self, size: int, gather: Gather) -> tuple[_C.Segment | None, str]:
        """This host's segment if every rank has attached its host's, or else why not."""
        segment, problem = None, ""
        if self.local_rank == 0:
            try:
                segment = _C.Segment.create(size)
            except _C.Error as error:
                problem = str(error)
        handle = gather(segment and segment.handle())[self.on_host[0]]
        if handle and self.local_rank != 0:
            try:
                segment = _C.Segment.attach(handle, size)
            except _C.Error as error:
                problem = str(error)
        for other, theirs in enumerate(gather(problem)):
            if theirs:
                return None, f"rank {other} {theirs}"
        return segment, ""
