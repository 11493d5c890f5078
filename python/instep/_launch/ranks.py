"""The processes of one attempt on this host, until the last has ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from instep._launch import grace, job
from instep._launch.verdict import Report
from instep._recovery.progress import Phase, Progress, Request
from instep._waiting import poll

# What a failed attempt waits for, before a restart.
_NOTICE_SECONDS = 5.0  # a Run to begin its save
_IDLE_SECONDS = 1.0  # under --elastic, a rank that has no Run with anything to save
_DYING_SECONDS = 10.0


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...


class Rank(NamedTuple):
    rank: int
    process: Process
    progress: Progress


class Ranks:
    """``seconds`` is the grace period. If a failure ``restarts`` the job, only saves get it."""

    def __init__(
        self, ranks: Sequence[Rank], attempt: int, seconds: float, restarts: bool, is_elastic: bool
    ) -> None:
        self.all = ranks
        self.statuses: dict[int, int | None] = {}  # of those that have ended
        self.signal = 0
        self.has_failed = False
        self._attempt = attempt
        self._seconds = seconds
        self._restarts = restarts
        self._idle_seconds = _IDLE_SECONDS if is_elastic else seconds
        self._ending_since: float | None = None
        self._is_asked_to_restart = False
        self._is_quiet = True

    def _running(self) -> list[Rank]:
        return [rank for rank in self.all if rank.rank not in self.statuses]

    def pass_on(self, number: int) -> None:
        """A script may have its own use for SIGUSR1, so that alone does not end the attempt."""
        for rank in self._running():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.kill if number == signal.SIGUSR1 else os.killpg)(rank.process.pid, number)
        if number != signal.SIGUSR1:
            self._stop_for(number)

    def _stop_for(self, number: int) -> None:
        self.signal = self.signal or number
        self._ending_since = self._ending_since or time.monotonic()

    def ask_to_restart(self) -> None:
        """At a step's end."""
        if self._ending_since is None:
            self._is_asked_to_restart = True
            self._request(Request.STOP)

    def end(self) -> None:
        """The attempt has failed."""
        self._ending_since = self._ending_since or time.monotonic()
        self._request(Request.SAVE)

    def _request(self, request: Request) -> None:
        for rank in self.all:
            rank.progress.request = request

    def poll(self) -> bool:
        """Whether all have ended."""
        for rank in self.all:
            status = rank.process.poll()
            if number := rank.progress.signal or signal.SIGUSR1 * (status == -signal.SIGUSR1):
                self._stop_for(number)
            if status is not None and rank.rank not in self.statuses:
                self._note(rank, status)
                if status != 0:
                    self.has_failed = True
                    self.end()
        if self._running() and self._ending_since is not None:
            self._await_survivors(time.monotonic() - self._ending_since)
        return not self._running()

    def _note(self, rank: Rank, status: int | None) -> None:
        self.statuses[rank.rank] = status
        job.write_ending(rank.process.pid, rank.rank, self._attempt, status)

    def _await_survivors(self, waited: float) -> None:
        if waited >= min(self._patience(), self._seconds) or job.is_claimed(grace.WAIVED):
            for rank in self._running():
                self._note(rank, None)
        elif self._is_quiet and waited > grace.QUIET_SECONDS:
            self._is_quiet = False
            cause = "the job is stopping" if self.signal else "a rank has failed"
            grace.say_waiting(cause, self._seconds, [rank.rank for rank in self._running()])

    def _patience(self) -> float:
        phases = {rank.progress.phase for rank in self._running()}
        if self.signal or self._is_asked_to_restart or not self._restarts or Phase.SAVING in phases:
            return self._seconds
        seconds = self._idle_seconds if Phase.IDLE in phases else 0
        return max(seconds, _NOTICE_SECONDS if Phase.TRAINING in phases else 0)

    def kill(self) -> None:
        """With their loaders' workers, and whatever else is left in their process groups."""
        for rank in self.all:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.process.pid, signal.SIGKILL)
        poll(lambda: all(rank.process.poll() is not None for rank in self.all), _DYING_SECONDS)

    def report(self) -> Report:
        progress = [rank.progress for rank in self.all]
        return Report(
            [self.statuses[rank.rank] for rank in self.all],
            self.signal,
            self._is_asked_to_restart,
            any(own.phase == Phase.SAVED for own in progress),
            *max((own.run, own.step) for own in progress),
        )
