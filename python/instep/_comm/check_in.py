"""Explains a long wait on the user's own group, where no PeerMonitor exists yet."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.settings import Settings
from instep._logger import Logger, raise_logged, record

_CHECK_IN_AFTER_SECONDS = 0.25
_LOOK_SECONDS = 1
SET_UP = "the set-up of the wrapper"


class StoreCheckIn:
    """A rank that has waited a moment checks in at the store. Those that have not are missing."""

    def __init__(
        self, group: dist.ProcessGroup, what: str, log: Logger, check: Callable[[], object] = bool
    ) -> None:
        """``check`` is called while waiting, and may raise."""
        self._check = check
        self._group = group
        self._what = what
        self._log = log
        self._has_checked_in = self._has_warned = False

    def __enter__(self) -> StoreCheckIn:
        """Around each wait."""
        self._has_checked_in = self._has_warned = False
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._has_checked_in and kind is not _C.PeerLostError:
            with contextlib.suppress(RuntimeError):
                self._store().delete_key(str(self._group.rank()))

    def still_waiting(self, since: float) -> None:
        waited = time.monotonic() - since
        if waited < _CHECK_IN_AFTER_SECONDS:
            return
        self._check_in()
        self._check()
        timeout = groups.timeout_of(self._group)
        if waited >= timeout:
            self.failed(f"timed out after {timeout:g} s")
        patience = Settings.from_environment().patience_within(timeout)
        if waited >= max(patience, 2 * _CHECK_IN_AFTER_SECONDS) and not self._has_warned:
            self._has_warned = True
            ranks, who = self._missing()
            message = f"{self._what} has waited {waited:.0f} s for {who}."
            record(self._log, "warning", message, {"cause": "slow", "ranks": ranks})

    def failed(self, what: str) -> NoReturn:
        self._check_in()
        time.sleep(2 * _CHECK_IN_AFTER_SECONDS)  # for the other ranks to check in
        _raise_lost(self._log, *self._missing(), self._what, what)

    def _store(self) -> c10d.Store:
        return groups.bounded_store(self._group, "waiting")

    def _check_in(self) -> None:
        if not self._has_checked_in:
            self._has_checked_in = True
            with contextlib.suppress(RuntimeError):
                self._store().set(str(self._group.rank()), "")

    def _missing(self) -> tuple[list[int], str]:
        ranks: list[int] = []
        # The store may have been lost with the rank that hosted it.
        with contextlib.suppress(RuntimeError):
            store = self._store()
            ranks = [r for r in range(self._group.size()) if not store.check([str(r)])]
        return ranks, _C.name_ranks(ranks) if ranks else "another rank"


class ProcessCheck:
    """Notices a death in the set-up on a group that is NCCL alone, where no connection closes.

    ``processes`` has the pid and start of each rank that /proc shows. The store tells other hosts.
    """

    def __init__(
        self, store: c10d.Store, processes: Mapping[int, tuple[int, int]], log: Logger
    ) -> None:
        self._store = store
        self._processes = processes
        self._log = log
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._ended: list[int] = []

    def __call__(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        # A rank may end with an error that this one is about to find too, so look once more.
        lost = self._ended
        self._ended = [
            r for r, (pid, start) in self._processes.items() if _C.process_start(pid) != start
        ]
        with contextlib.suppress(RuntimeError):  # the store may have ended with that rank
            if lost or self._store.check(["lost"]):
                lost = json.loads(self._store.compare_set("lost", "", json.dumps(lost)))
        if lost:
            _raise_lost(self._log, lost, _C.name_ranks(lost), SET_UP, "its process has ended")


def _raise_lost(log: Logger, ranks: list[int], who: str, call: str, evidence: str) -> NoReturn:
    error = _C.PeerLostError(
        f"{who} did not take part in {call}:\n  {evidence}\n"
        "Every rank of the group must get there. Look for an error in that rank's own output."
    )
    raise_logged(log, error, "lost", ranks=ranks)
