"""What ranks do between two steps, as a pure function of what each says.

A step counts as soon as one rank has finished it: any rank that has not takes that one's state. If
none has, all repeat it. So backward needs no round after its gradients have been averaged.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple


class Position(NamedTuple):
    """Ordered by progress."""

    step: int = 0
    epoch: int = 0
    seen: int = 0  # samples of that epoch
    has_begun: bool = False  # the script's code for the start of the epoch has run


@dataclasses.dataclass(frozen=True)
class Status:
    position: Position | None  # None for a rank that has no state to offer
    saved: Position | None = None
    is_doubtful: bool = False  # its model may not be the others', as after a failed broadcast
    wants_stop: bool = False
    newcomers: tuple[str, ...] = ()
    settings: str = ""  # which all who give them must share
    problem: str = ""

    def encode(self) -> bytes:
        return json.dumps(list(vars(self).values())).encode()

    @classmethod
    def decode(cls, data: bytes) -> Status:
        position, saved, is_doubtful, wants_stop, newcomers, *texts = json.loads(data)
        positions = [fields and Position(*fields) for fields in (position, saved)]
        return cls(positions[0], positions[1], is_doubtful, wants_stop, tuple(newcomers), *texts)


@dataclasses.dataclass(frozen=True)
class Verdict:
    source: int | None  # the rank whose state counts, unless there is none
    behind: tuple[int, ...]  # those that must take it
    saved: Position | None
    stops: bool
    newcomers: tuple[str, ...]


def decide(statuses: Sequence[Status]) -> Verdict:
    offers = [(s.position, not s.is_doubtful, -r) for r, s in enumerate(statuses) if s.position]
    source = -max(offers)[2] if offers else None
    behind = tuple(
        rank
        for rank, status in enumerate(statuses)
        if source not in (None, rank)
        and (status.is_doubtful or status.position != max(offers)[0] or not max(offers)[1])
    )
    return Verdict(
        source,
        behind,
        max((status.saved for status in statuses if status.saved), default=None),
        any(status.wants_stop for status in statuses),
        tuple(sorted({name for status in statuses for name in status.newcomers})),
    )
