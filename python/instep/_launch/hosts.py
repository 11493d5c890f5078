"""What a job's launchers tell each other during one attempt, through the rendezvous's store."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from instep._launch.rendezvous import Place, Rendezvous
from instep._launch.verdict import History, Report, Rules, Verdict, judge
from instep._waiting import in_background, is_done_within, poll

T = TypeVar("T")

NEW = 1 << 30  # as a host's first attempt, until it has had one
_TICK_SECONDS = 0.02
_LINGERING_SECONDS = 5


class EndpointLostError(Exception):
    """The store has failed, or does not answer."""


def within(seconds: float, call: Callable[[], T], gives_up: Callable[[], object] = bool) -> T:
    """A store that is cut off or frozen blocks its callers beyond any timeout of its own."""
    outcome = in_background(call, "instep-store")
    # Ticks and not the clock, so that the time for which this host is suspended does not count.
    for _ in range(int(seconds / _TICK_SECONDS)):
        if is_done_within(outcome, _TICK_SECONDS) or gives_up():
            break
    if not outcome.done():
        raise EndpointLostError(f"no answer in {seconds:g} s")
    return outcome.result()


class Hello(NamedTuple):
    since: int  # the host's first attempt. Earlier hosts get the lower ranks.
    node_rank: int
    name: str
    ranks: int
    history: History


class News(NamedTuple):
    has_failed: bool = False  # a rank on some host has
    has_newcomer: bool = False
    is_over: bool = False  # the others have gone on without this host


class Hosts:
    """``silence`` is the seconds after which a host, or the endpoint, counts as lost."""

    def __init__(self, rendezvous: Rendezvous, place: Place, silence: float) -> None:
        self._rendezvous = rendezvous
        self.store, self._index, self.count = place
        self._silence = silence
        self._beats: dict[int, tuple[int, int]] = {}  # each one's last, and the looks since

    def _ask(self, call: Callable[[], T]) -> T:
        if self._rendezvous.is_local:
            return call()
        try:
            return within(max(2 * self._silence, 10), call)
        except EndpointLostError:
            raise
        except Exception as error:
            raise EndpointLostError(str(error.__cause__ or error).partition("\n")[0]) from error

    def _put(self, key: str, value: object) -> None:
        self.store.set(key, json.dumps(value))

    def _get(self, key: str) -> Any:
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def _await(self, key: str, seconds: float) -> Any:
        return poll(lambda: self._get(key), seconds)

    def greet(self, since: int, node_rank: int, ranks: int, history: History, wait: float) -> bool:
        """It blocks. False if a host has been lost since the rendezvous."""
        has_begun = self._rendezvous.has_begun()  # before any host of this round can say so
        self._put(
            f"hello/{self._index}", Hello(since, node_rank, socket.gethostname(), ranks, history)
        )
        found = [self._await(f"hello/{index}", wait) for index in range(self.count)]
        if None in found:
            return False
        self._hellos = [Hello._make([*own[:4], History(*own[4])]) for own in found]
        # The old ones may be training still, cut off from the endpoint.
        self.has_no_old_host = has_begun and all(hello.since == NEW for hello in self._hellos)
        order = sorted(range(self.count), key=lambda index: self._hellos[index][:2])
        self.rank = order.index(self._index)
        self.sizes = [self._hellos[index].ranks for index in order]
        self.history = max(
            (self._hellos[index].history for index in order), key=lambda h: h.attempt
        )
        if self.rank == 0:
            self._ranks_store = self._rendezvous.store_for_ranks()
            self._put("master", [self._rendezvous.address, self._ranks_store.port])
        self.master = self._await("master", wait)
        return self.master is not None

    def poll(self, has_failed: bool) -> News:
        """Also this host's heartbeat."""

        def ask() -> News:
            self.store.add(f"beat/{self._index}", 1)
            failures = self.store.add("failures", int(has_failed))
            has_newcomer = self._rendezvous.has_newcomer()
            is_over = self.store.check(["verdict"]) or self._rendezvous.is_superseded()
            return News(failures > 0, has_newcomer, is_over)

        return self._ask(ask)

    def settle(self, report: Report, rules: Rules, gives_up: Callable[[], bool]) -> Verdict | None:
        """Waits for every host that is alive. One host judges, so that all act alike."""
        self._ask(lambda: self._put(f"report/{self._index}", report))
        has_failed = set(report.statuses) != {0}
        while (verdict := self._ask(lambda: self._look(rules))) is None:
            if gives_up():
                return None
            if self.poll(has_failed).is_over and not self._ask(lambda: self._get("verdict")):
                return Verdict(None, "the other hosts have gone on without this one", self.history)
            time.sleep(5 * _TICK_SECONDS)
        with contextlib.suppress(EndpointLostError):  # its host has had the verdict too
            self._ask(lambda: self._linger(verdict))
        return verdict

    def _look(self, rules: Rules) -> Verdict | None:
        if (found := self._get("verdict")) is None:
            reports = [self._get(f"report/{index}") for index in range(self.count)]
            awaited = [n for n, report in enumerate(reports) if not (report or self._is_silent(n))]
            if awaited:
                return None
            if self.store.add("judges", 1) == 1:
                names = [hello.name for hello in self._hellos]
                verdict = judge([r and Report(*r) for r in reports], names, rules, self.history)
                self._put("verdict", [*verdict, sum(map(bool, reports))])
            if (found := self._await("verdict", self._silence)) is None:
                found = [1, "a host was lost while it judged the attempt.", self.history, 0]
        self._readers = found[3]
        return Verdict(found[0], found[1], History(*found[2]))

    def _is_silent(self, index: int) -> bool:
        beat = self.store.add(f"beat/{index}", 0)
        last, looks = self._beats.get(index, (-1, 0))
        self._beats[index] = beat, (looks + 1 if beat == last else 0)
        return self._beats[index][1] * 5 * _TICK_SECONDS > self._silence

    def _linger(self, verdict: Verdict) -> None:
        """The store may live in this process, and the others have yet to read from it."""
        self.store.add("readers", 1)
        if verdict.status is not None:
            poll(lambda: self.store.add("readers", 0) >= self._readers, _LINGERING_SECONDS)
