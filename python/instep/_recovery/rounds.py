"""What ranks tell each other between steps, and what all of them conclude from it."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from instep import _C
from instep._comm.peers import Peers
from instep._data.cursor import Position
from instep._logger import Logger, format_by_rank, raise_logged

T = TypeVar("T")

RESTART = 255  # in place of a signal's number: the launcher starts the job again
_STATUS = struct.Struct("=qqq?BIBB")
_PLACES = (
    "at an epoch's start",
    "at a step's end",
    "at an epoch's end",
    "in run.save()",
    "leaving the Run",
)
EPOCH_START, STEP_END, EPOCH_END, NAMED_SAVE, EXIT = range(len(_PLACES))


class Report(NamedTuple):
    """What a rank that saves has to say."""

    digest: int = 0  # of its whole state, if it has one
    wants_save: bool = False
    problem: str = ""  # of its last write


NO_REPORT = Report()


class Verdict(NamedTuple):
    stop: int  # a signal's number, RESTART or 0
    saves: bool
    differs: bool  # whether the ranks' states do
    has_problem: bool


def decide(statuses: Sequence[tuple[Any, ...]]) -> Verdict:
    """From each rank's digest, reason to stop, and flags."""
    digests, stops, flags = zip(*statuses, strict=True)
    stop = min(filter(None, stops), default=0)
    return Verdict(
        stop, any(f & 1 for f in flags), len(set(digests)) > 1, any(f & 2 for f in flags)
    )


class Rounds:
    """Every method is collective."""

    def __init__(self, group: dist.ProcessGroup | None, log: Logger, loop: str) -> None:
        """Without a group, this process is alone and has no ``peers``."""
        self.rank, self.size, self._ranks = 0, 1, [0]
        if group is not None:
            self.peers = Peers(group, log, loop)
            self.rank, self.size = group.rank(), group.size()
            self._ranks = dist.get_process_group_ranks(group)
        self._is_alone = group is None
        self._log = log

    def exchange(self, mine: bytes) -> list[bytes]:
        """Every rank's message, or nothing if all are equal."""
        return [] if self._is_alone else self.peers.exchange(mine)

    def meet(
        self, position: Position, place: int, stop: int = 0, report: Report = NO_REPORT
    ) -> Verdict | None:
        """None after one round if no rank has anything to say, as after most steps."""
        digest, saves, problem = report
        flags = saves | bool(problem) << 1
        mine = _STATUS.pack(*position, place, digest, stop, flags)
        messages = self.peers.exchange(mine)
        if not (messages or stop or flags):
            return None
        statuses = [_STATUS.unpack(m) if len(m) == _STATUS.size else () for m in messages or [mine]]
        if len({status[:5] for status in statuses}) > 1:
            self._raise_apart(list(map(_describe, statuses)))
        verdict = decide([status[5:] for status in statuses])
        if verdict.has_problem:
            self.raise_any(problem)
        return verdict

    def _raise_apart(self, places: Sequence[str]) -> None:
        error = _C.DesyncError(
            f"ranks are at different places in Run's loop.\n{format_by_rank(places, self._ranks)}\n"
            "Every rank must leave a loop, and call run.save(), at the same step. Decide that from "
            "a value that all ranks share."
        )
        raise_logged(self._log, error, "desync")

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's JSON value."""
        encoded = json.dumps(mine).encode()
        return list(map(json.loads, self.exchange(encoded))) or [json.loads(encoded)] * self.size

    def require_equal(self, settings: str) -> None:
        if len(set(found := self.gather(settings))) > 1:
            table = format_by_rank(found, self._ranks)
            message = f"ranks have different settings for Run or its sampler.\n{table}"
            raise_logged(self._log, _C.MismatchError(message), "mismatch")

    def raise_any(self, problem: str) -> None:
        problems = self.gather(problem)
        if first := next(filter(None, problems), None):
            ranks = [rank for rank, own in zip(self._ranks, problems, strict=True) if own == first]
            where = f"on {_C.name_ranks(ranks)}, " * (len(ranks) < self.size)
            raise_logged(self._log, _C.Error(where + first), "checkpoint", ranks=ranks)

    def attempt(self, work: Callable[[], T]) -> T:
        """If it raises ``instep.Error`` on any rank, all do. It must not communicate."""
        try:
            result = work()
        except _C.Error as error:
            self.raise_any(str(error))
            raise
        self.raise_any("")
        return result


def _describe(status: tuple[Any, ...]) -> str:
    if not status:
        return "inside a step"
    return f"{_PLACES[status[4]]}, after step {status[0]} in epoch {status[1]}"
