"""Sets up a wrapper's channel: chooses the transport, together with the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import time
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C, _groups
from instep._logger import Logger
from instep._settings import Settings
from instep._watch import watch_for

_TICK_SECONDS = 0.05
_serials = itertools.count()
_unconnected: weakref.WeakSet[Connector] = weakref.WeakSet()


class Connector:
    """Connects one wrapper, at the moment when it first has to communicate."""

    def __init__(self, log: Logger) -> None:
        self.settings = Settings.from_environment()
        self.transport: str | None = None
        self.wrapper = 0
        self._log = log
        self._serial = next(_serials)
        _unconnected.add(self)

    def connect(self, group: dist.ProcessGroup, device: torch.device | None) -> _C.Channel:
        """Collective."""
        watch = watch_for(group, device, self.settings.host, self._log)
        timeout = _groups.timeout_of(group)
        patience = self.settings.patience_within(timeout)
        vigil = _C.Vigil(watch.watcher, patience, timeout, self._log._handle)
        self.wrapper = vigil.wrapper()
        meeting = _Meeting(group, c10d.PrefixStore(str(self.wrapper), watch.store), vigil)
        try:
            channel = self._open(meeting)
        except BaseException:
            vigil.leave("failed to set up the wrapper")
            raise
        _unconnected.discard(self)
        message = f"CPU gradients travel over {self.transport}"
        self._log._receive("transport", message, {"transport": self.transport})
        return channel

    def _open(self, meeting: _Meeting) -> _C.Channel:
        group = meeting.group
        offers = meeting.gather(
            {
                "problem": self.settings.problem,
                "transport": self.settings.transport,
                "host": self.settings.host,
                "serial": self._serial,
                "unconnected": sorted(connector._serial for connector in _unconnected),
            }
        )
        self._check(offers)
        wishes = {offer["transport"] for offer in offers}
        hosts = sorted({offer["host"] for offer in offers})
        if "c10d" in wishes:
            obstacle = "another rank has INSTEP_TRANSPORT=c10d"
        elif len(hosts) > 1:
            obstacle = f"the ranks are on {len(hosts)} hosts, {hosts[0]} and {hosts[1]} among them"
        else:
            segment, obstacle = _share_memory(meeting)
            if segment is not None:
                self.transport = "shm"
                use_worker = has_spare_cores(group.size())
                return _C.Channel.over_shm(group, segment, use_worker, meeting.vigil)
            if "shm" not in wishes and group.rank() == 0:
                message = f"falling back to the slower c10d transport, because {obstacle}."
                self._log._receive("warning", message, {"cause": "fallback"})
        if "shm" in wishes:
            self._log._raise(
                _C.Error(f"INSTEP_TRANSPORT=shm cannot be used, because {obstacle}. Use auto.")
            )

        self.transport = "c10d"
        headers = _groups.private_gloo(group, meeting.store, "headers", threads=1)
        data = None
        if not _groups.carries_cpu_without_gloo(group):
            data = _groups.private_gloo(group, meeting.store, "data", threads=2)
        return _C.Channel.over_c10d(group, headers, data, meeting.vigil)

    def _check(self, offers: list[Any]) -> None:
        if ranks := [rank for rank, offer in enumerate(offers) if offer["problem"]]:
            problem = offers[ranks[0]]["problem"]
            ranks = [rank for rank in ranks if offers[rank]["problem"] == problem]
            self._log._raise(_C.Error(f"on {_C.name_ranks(ranks)}, {problem}"), ranks=ranks)
        # Wrappers pair up in the order they connect. A copy made on one rank alone shifts that
        # rank's serial numbers, so they are evidence only if all ranks hold the same ones.
        first = offers[0]
        ranks = [rank for rank, offer in enumerate(offers) if offer["serial"] != first["serial"]]
        if ranks and all(offer["unconnected"] == first["unconnected"] for offer in offers):
            error = _C.DesyncError(
                f"{_C.name_ranks(ranks)} began to train another wrapper than rank 0 did. Run the "
                "wrappers' forwards and backwards in the same order on every rank."
            )
            self._log._raise(error, "crossed", ranks=ranks)


def refuse_on_all_ranks(error: Exception, group: dist.ProcessGroup | None, log: Logger) -> NoReturn:
    """Raise a constructor's error, after telling the ranks of ``group`` that wait for this one."""
    if group is not None:
        connector = Connector(log)
        connector.settings = dataclasses.replace(connector.settings, problem=str(error))
        with contextlib.suppress(_C.Error):  # which logs it, and is what the other ranks raise
            connector.connect(group, None)
        raise error
    log._raise(error)


def has_spare_cores(ranks: int) -> bool:
    """Whether each rank could run a thread beside its training threads without displacing any."""
    return len(os.sched_getaffinity(0)) >= ranks * (torch.get_num_threads() + 1)


def _share_memory(meeting: _Meeting) -> tuple[_C.Segment | None, str]:
    """A segment that every rank has attached, or else why there is none."""
    group = meeting.group
    segment, problem = None, ""
    if group.rank() == 0:
        try:
            segment = _C.Segment.create(group.size())
        except _C.Error as error:
            problem = str(error)
    ticket = meeting.gather(segment and segment.ticket())[0]
    if ticket and group.rank() != 0:
        try:
            segment = _C.Segment.attach(ticket, group.size())
        except _C.Error as error:
            problem = str(error)
    for rank, theirs in enumerate(meeting.gather(problem)):
        if theirs:
            return None, f"rank {rank} {theirs}"
    return segment, ""


class _Meeting:
    """Rounds of all-gather through the store, under the watch."""

    def __init__(self, group: dist.ProcessGroup, store: c10d.Store, vigil: _C.Vigil) -> None:
        self.group = group
        self.store = store
        self.vigil = vigil
        self._rounds = 0

    def gather(self, mine: object) -> list[Any]:
        self._rounds += 1
        self.vigil.count_round()
        keys = [f"{self._rounds}/{rank}" for rank in range(self.group.size())]
        since = time.monotonic()
        try:
            self.store.set(keys[self.group.rank()], json.dumps(mine))
            # The store's own wait could be neither interrupted nor explained.
            while not self.store.check(keys):
                time.sleep(min((time.monotonic() - since) / 4, _TICK_SECONDS))
                self.vigil.still_waiting(since)
            return [json.loads(text) for text in self.store.multi_get(keys)]
        except dist.DistError as error:
            self.vigil.failed(str(error))
            raise
