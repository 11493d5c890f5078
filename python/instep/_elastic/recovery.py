"""Takes a rank from a failure to a new connection, by the rules of ``membership``."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from typing import NoReturn

import torch.distributed as dist

from instep import _C
from instep._comm.gloo import in_background
from instep._elastic import membership, records
from instep._elastic.connection import Connection, Options
from instep._elastic.link import Link
from instep._elastic.membership import Exit, Member
from instep._logger import Logger, raise_logged

_TICK_SECONDS = 0.005
_IDLE_TICK_SECONDS = 0.02
# For the other ranks to show up, once the group's timeout has run out.
_GRACE_SECONDS = 3.0
_LEAST_SECONDS_TO_START = 120.0
_MOST_FAILURES = 5


class Recovery:
    def __init__(self, link: Link, options: Options) -> None:
        self._link = link
        self._options = options
        self._timeout = options.timeout.total_seconds()
        self._member: Member
        self._deadline = 0.0
        self._failures: list[membership.Names] = []  # in a row, of attempts to connect
        self._most_failures = _MOST_FAILURES
        self.is_evicted = False
        self.error: BaseException | None = None  # once this rank has given up

    def found(self) -> None:
        self._member = membership.founder(self._link.name, self._link.directory["founders"])
        self._deadline = time.monotonic() + max(self._timeout, _LEAST_SECONDS_TO_START)
        self._link.publish({"role": "member"})

    def await_admission(self) -> None:
        """The launcher ends this process if no member is left to admit it."""
        self._link.publish({"role": "waiting"})
        while (member := membership.newcomer(self._link.name, self._link.peers)) is None:
            time.sleep(_IDLE_TICK_SECONDS)
            self._link.refresh()
        self._deadline = time.monotonic() + self._timeout
        self._most_failures = 2  # so that a process which cannot connect gives up before the rest
        self._take(member)

    def note_failure(self, is_timeout: bool, newcomers: membership.Names = ()) -> None:
        """Tells the others that this rank is alive, however long it takes to reach ``connect``."""
        self._deadline = time.monotonic() + (_GRACE_SECONDS if is_timeout else self._timeout)
        self._member = membership.after_failure(self._member, newcomers)
        self._link.refresh()
        member = membership.advance(self._member, self._link.peers, is_overdue=False)
        if isinstance(member, Member):  # or else `connect` will find out
            self._take(member)

    def connect(self) -> Connection:
        """Call ``note_connected`` or ``note_failure`` after the first exchange on it."""
        attempt, tried = None, None
        try:
            while True:
                self._advance()
                if attempt is not None and tried != self._member.proposal:
                    _abandon(attempt)
                    attempt = None
                if attempt is None and membership.is_agreed(self._member, self._link.peers):
                    self._member = membership.connecting(self._member)
                    attempt, tried = self._start(), self._member.proposal
                if attempt is None:
                    time.sleep(_TICK_SECONDS)
                elif concurrent.futures.wait([attempt], _TICK_SECONDS).done:
                    try:
                        attempt.result().finish()
                    except (RuntimeError, OSError) as error:
                        self._count_failure(error)
                    else:
                        connection, attempt = attempt.result(), None
                        return connection
        finally:
            if attempt is not None:
                _abandon(attempt)

    def note_connected(self) -> None:
        self._member = membership.connected(self._member)
        self._failures, self._most_failures = [], _MOST_FAILURES

    def _start(self) -> concurrent.futures.Future[Connection]:
        link, proposal, options = self._link, self._member.proposal, self._options
        # Connecting, which a rank that has stopped meanwhile holds up, has the whole timeout.
        self._deadline = max(self._deadline, time.monotonic() + self._timeout)

        def make() -> Connection:
            store = link.store_of(proposal.members[0])
            return Connection(store, proposal, link.name, options)

        return in_background(make)

    def _count_failure(self, error: Exception) -> None:
        self._failures.append(self._member.proposal.members)
        if self._failures.count(self._failures[-1]) >= self._most_failures:
            self.give_up(f"the ranks are alive, but cannot connect: {error}", stops_job=False)
        self.note_failure(is_timeout=False)

    def _advance(self) -> None:
        try:
            self._link.refresh()
        except dist.DistError:
            self.error = _C.PeerLostError("this rank's launcher has ended, so it cannot go on.")
            raise self.error from None
        if stop := records.stop_in(self._link.directory):
            if stop["status"] != 1:
                self.error = SystemExit(stop["status"])
                raise self.error
            self.give_up(stop["reason"], stops_job=False)
        is_overdue, number = time.monotonic() > self._deadline, self._member.proposal.number
        self._take(membership.advance(self._member, self._link.peers, is_overdue))
        if is_overdue or self._member.proposal.number != number:
            self._deadline = max(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def _take(self, member: Member | Exit) -> None:
        if member is Exit.EVICTED:
            self.is_evicted = True
            self.give_up(
                "the other ranks have gone on without this one, which did not answer within the "
                "group's timeout.",
                stops_job=False,
            )
        if member is Exit.NO_QUORUM:
            self._link.publish({"is_cut_off": True})
            self.give_up(
                "this rank cannot reach a majority of the ranks, which may be training without it.",
                stops_job=False,
            )
        self._member = member
        self._link.publish({"proposal": member.proposal.encode()})

    def give_up(self, reason: str, stops_job: bool) -> NoReturn:
        if stops_job:
            self._link.publish({"stop": {"reason": reason, "status": 1}})
        self._link.publish({"has_left": True})
        self.error = error = _C.PeerLostError(reason)
        raise_logged(Logger(), error, "unrepairable")


def _abandon(attempt: concurrent.futures.Future[Connection]) -> None:
    def close(done: concurrent.futures.Future[Connection]) -> None:
        with contextlib.suppress(RuntimeError, OSError, KeyError):  # it never was one
            done.result().close("gave up connecting")

    attempt.add_done_callback(close)
