"""Connects a communicator to its peers on the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
import weakref
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.gloo import GlooFactory
from instep._comm.monitor import monitor_for
from instep._comm.settings import Settings
from instep._comm.store_rendezvous import StoreRendezvous
from instep._comm.topology import connect_ranks, count_cores, threads_for
from instep._logger import Logger, handle_of, raise_logged, record

Connection = tuple[_C.Topology, _C.Watchdog, dist.ProcessGroup]

_TICK_SECONDS = 0.01
_serials = itertools.count()
_unconnected: weakref.WeakValueDictionary[int, Bootstrap] = weakref.WeakValueDictionary()
_locks: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


class Bootstrap:
    """Connects one communicator, at the moment when it first has to communicate.

    Communicators pair up in the order in which they connect, one at a time. If threads come in
    different orders on the ranks, all ranks first connect the one that rank 0 has come to.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, log: Logger, holder: _C.Holder = _C.Holder.WRAPPER
    ) -> None:
        self.group = group  # None for the default, which may not exist yet
        self.settings = Settings.from_environment()
        self.transport: str | None = None
        self.store: c10d.Store | None = None  # with keys that are this communicator's alone
        self._log = log
        self._holder = holder
        self._connection: Connection | None = None
        self._serial = next(_serials)
        _unconnected[self._serial] = self

    def new_communicator(self) -> _C.Communicator:
        """It refers to this object weakly."""
        return _C.Communicator(self._holder, self, handle_of(self._log))

    def connect(self) -> Connection:
        """Collective."""
        group = groups.resolve(self.group, self._log)
        lock = _locks.setdefault(group, threading.RLock())
        while self._connection is None:
            if lock.acquire(timeout=_TICK_SECONDS):  # its holder's waits have deadlines
                try:
                    due: Bootstrap | None = self if self._connection is None else None
                    while due is not None:
                        due = due._try_to_connect(group)
                finally:
                    lock.release()
        connection, self._connection = self._connection, None
        return connection

    def _try_to_connect(self, group: dist.ProcessGroup) -> Bootstrap | None:
        """Returns the one that all ranks must connect now, if they have come to different ones."""
        monitor = monitor_for(group, self.settings.host, self._log)
        timeout = groups.timeout_of(group)
        patience = self.settings.patience_within(timeout)
        watchdog = _C.Watchdog(monitor.peer_monitor, patience, timeout, handle_of(self._log))
        watchdog.set_holder(self._holder)
        store = c10d.PrefixStore(str(watchdog.wrapper()), monitor.store)
        rendezvous = StoreRendezvous(group, store, watchdog)
        try:
            offers = rendezvous.gather(self._offer())
            self._refuse_problems(offers)
            if first := self._first_of_crossed(offers):
                return first
            topology = self._open(offers, rendezvous, monitor.gloo)
        except BaseException as error:
            # All ranks come to our own errors by themselves. Any other must be made known.
            leave = watchdog.leave if isinstance(error, _C.Error) else watchdog.leave_in_exchange
            leave("failed to set up the wrapper")
            raise
        monitor.gloo.delete_spent_keys()
        _unconnected.pop(self._serial, None)
        self.store = store
        message = f"CPU tensors travel over {self.transport}"
        record(self._log, "transport", message, {"transport": self.transport})
        self._connection = topology, watchdog, group
        return None

    def _offer(self) -> dict[str, Any]:
        return {
            "problem": self.settings.problem,
            "transport": self.settings.transport,
            "host": self.settings.host,
            "cores": count_cores(),
            "serial": self._serial,
            "unconnected": sorted(_unconnected),
            "is_on_users_thread": _is_on_users_thread(),
        }

    def _open(
        self, offers: list[Any], rendezvous: StoreRendezvous, gloo: GlooFactory
    ) -> _C.Topology:
        hosts = [offer["host"] for offer in offers]
        requested = {offer["transport"] for offer in offers}
        threads = threads_for([offer["cores"] for offer in offers])
        self.transport, topology = connect_ranks(
            rendezvous, gloo, hosts, requested, threads, self._log
        )
        return topology

    def _refuse_problems(self, offers: list[Any]) -> None:
        if ranks := [rank for rank, offer in enumerate(offers) if offer["problem"]]:
            problem = offers[ranks[0]]["problem"]
            ranks = [rank for rank in ranks if offers[rank]["problem"] == problem]
            raise_logged(self._log, _C.Error(f"on {_C.name_ranks(ranks)}, {problem}"), ranks=ranks)

    def _first_of_crossed(self, offers: list[Any]) -> Bootstrap | None:
        # A copy made on one rank alone shifts that rank's serial numbers, so they are evidence
        # only if all ranks hold the same ones.
        first = offers[0]
        ranks = [rank for rank, offer in enumerate(offers) if offer["serial"] != first["serial"]]
        if not ranks or any(offer["unconnected"] != first["unconnected"] for offer in offers):
            return None
        if any(offer["is_on_users_thread"] for offer in offers):
            return _unconnected[first["serial"]]
        error = _C.DesyncError(
            f"{_C.name_ranks(ranks)} began to train another wrapper than rank 0 did. Run the "
            "wrappers' forwards and backwards in the same order on every rank."
        )
        raise_logged(self._log, error, "crossed", ranks=ranks)


def _is_on_users_thread() -> bool:
    """Neither on the main one, nor on one of autograd's, which Python knows only as a dummy."""
    return any(
        thread.ident == threading.get_ident() and not isinstance(thread, threading._DummyThread)
        for thread in threading.enumerate()
        if thread is not threading.main_thread()
    )


def refuse_on_all_ranks(error: Exception, group: dist.ProcessGroup | None, log: Logger) -> NoReturn:
    """Raise a constructor's error, after telling the ranks of ``group`` that wait for this one."""
    if group is not None:
        bootstrap = Bootstrap(group, log)
        bootstrap.settings = dataclasses.replace(bootstrap.settings, problem=str(error))
        with contextlib.suppress(_C.Error):  # which logs it, and is what the other ranks raise
            bootstrap.connect()
        raise error
    raise_logged(log, error)
