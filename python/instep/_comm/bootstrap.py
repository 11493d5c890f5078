"""Connects a communicator to its peers on the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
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

_serials = itertools.count()
_unconnected: weakref.WeakSet[Bootstrap] = weakref.WeakSet()


class Bootstrap:
    """Connects one communicator, at the moment when it first has to communicate."""

    def __init__(self, group: dist.ProcessGroup | None, log: Logger) -> None:
        self.group = group  # None for the default, which may not exist yet
        self.settings = Settings.from_environment()
        self.transport: str | None = None
        self.store: c10d.Store | None = None  # with keys that are this communicator's alone
        self._log = log
        self._serial = next(_serials)
        _unconnected.add(self)

    def connect(self) -> tuple[_C.Topology, _C.Watchdog, dist.ProcessGroup]:
        """Collective."""
        group = groups.resolve(self.group, self._log)
        monitor = monitor_for(group, self.settings.host, self._log)
        timeout = groups.timeout_of(group)
        patience = self.settings.patience_within(timeout)
        watchdog = _C.Watchdog(monitor.peer_monitor, patience, timeout, handle_of(self._log))
        store = c10d.PrefixStore(str(watchdog.wrapper()), monitor.store)
        try:
            topology = self._open(StoreRendezvous(group, store, watchdog), monitor.gloo)
        except BaseException as error:
            # All ranks come to our own errors by themselves. Any other must be made known.
            leave = watchdog.leave if isinstance(error, _C.Error) else watchdog.leave_in_exchange
            leave("failed to set up the wrapper")
            raise
        monitor.gloo.delete_spent_keys()
        _unconnected.discard(self)
        self.store = store
        message = f"CPU tensors travel over {self.transport}"
        record(self._log, "transport", message, {"transport": self.transport})
        return topology, watchdog, group

    def _open(self, rendezvous: StoreRendezvous, gloo: GlooFactory) -> _C.Topology:
        offers = rendezvous.gather(
            {
                "problem": self.settings.problem,
                "transport": self.settings.transport,
                "host": self.settings.host,
                "cores": count_cores(),
                "serial": self._serial,
                "unconnected": sorted(bootstrap._serial for bootstrap in _unconnected),
            }
        )
        self._check(offers)
        hosts = [offer["host"] for offer in offers]
        requested = {offer["transport"] for offer in offers}
        threads = threads_for([offer["cores"] for offer in offers])
        self.transport, topology = connect_ranks(
            rendezvous, gloo, hosts, requested, threads, self._log
        )
        return topology

    def _check(self, offers: list[Any]) -> None:
        if ranks := [rank for rank, offer in enumerate(offers) if offer["problem"]]:
            problem = offers[ranks[0]]["problem"]
            ranks = [rank for rank in ranks if offers[rank]["problem"] == problem]
            raise_logged(self._log, _C.Error(f"on {_C.name_ranks(ranks)}, {problem}"), ranks=ranks)
        # Wrappers pair up in the order they connect. A copy made on one rank alone shifts that
        # rank's serial numbers, so they are evidence only if all ranks hold the same ones.
        first = offers[0]
        ranks = [rank for rank, offer in enumerate(offers) if offer["serial"] != first["serial"]]
        if ranks and all(offer["unconnected"] == first["unconnected"] for offer in offers):
            error = _C.DesyncError(
                f"{_C.name_ranks(ranks)} began to train another wrapper than rank 0 did. Run the "
                "wrappers' forwards and backwards in the same order on every rank."
            )
            raise_logged(self._log, error, "crossed", ranks=ranks)


def refuse_on_all_ranks(error: Exception, group: dist.ProcessGroup | None, log: Logger) -> NoReturn:
    """Raise a constructor's error, after telling the ranks of ``group`` that wait for this one."""
    if group is not None:
        bootstrap = Bootstrap(group, log)
        bootstrap.settings = dataclasses.replace(bootstrap.settings, problem=str(error))
        with contextlib.suppress(_C.Error):  # which logs it, and is what the other ranks raise
            bootstrap.connect()
        raise error
    raise_logged(log, error)
