"""The set-up of a communicator, in the order in which it happens.

1. Resolve the group.
2. Once for each group, find the hosts and link the ranks' monitors.
3. Start the watchdog, which explains every later wait.
4. Compare settings, choose the transport, and connect.
5. For a wrapper, watch the user's own collectives, and start the trace.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import threading
import weakref
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C, _trace
from instep._comm import all_gather, descriptors, gloo, groups, monitor, topology
from instep._comm.check_in import SET_UP, ProcessCheck, StoreCheckIn
from instep._comm.collective_watch import watch_collectives
from instep._comm.hosts import Hosts
from instep._comm.members import Members, introduce
from instep._comm.monitor import GroupMonitor
from instep._comm.rendezvous import Rendezvous
from instep._comm.settings import Settings
from instep._comm.stack_sampler import StackSampler
from instep._comm.topology import threads_for
from instep._logger import Logger, handle_of, raise_logged, record
from instep._waiting import TICK_SECONDS

Connection = tuple[_C.Topology, _C.Watchdog, dist.ProcessGroup]

_NEW_STORE_TIMEOUT = datetime.timedelta(seconds=40)
_serials = itertools.count()
_unconnected: weakref.WeakValueDictionary[int, Bootstrap] = weakref.WeakValueDictionary()
_locks: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


class Bootstrap:
    """Connects one communicator, at the moment when it first has to communicate.

    Communicators pair up in the order in which they connect, one at a time. If threads come in
    different orders on the ranks, all ranks first connect the one that rank 0 has come to.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        log: Logger,
        holder: _C.Holder,
        has_accelerator: bool = False,
    ) -> None:
        self.group = group  # None for the default, which may not exist yet
        self.settings = Settings.from_environment()
        self.transport: str | None = None
        self.store: c10d.Store | None = None  # with keys that are this communicator's alone
        self._log = log
        self._holder = holder
        self._has_accelerator = has_accelerator
        self._connection: Connection | None = None
        self._serial = next(_serials)
        _unconnected[self._serial] = self

    def new_communicator(self) -> _C.Communicator:
        """It refers to this object weakly, and calls ``connect``."""
        return _C.Communicator(self._holder, self, handle_of(self._log))

    def connect(self) -> Connection:
        """Collective."""
        group = groups.resolve(self.group, self._log)
        lock = _locks.setdefault(group, threading.RLock())
        while self._connection is None:
            if lock.acquire(timeout=TICK_SECONDS):  # its holder's waits have deadlines
                try:
                    due: Bootstrap | None = self if self._connection is None else None
                    while due is not None:
                        due = due._set_up(group)
                finally:
                    lock.release()
        connection, self._connection = self._connection, None
        return connection

    def _set_up(self, group: dist.ProcessGroup) -> Bootstrap | None:
        """Returns the one that all ranks must connect now, if they have come to different ones."""
        log, timeout = self._log, groups.timeout_of(group)
        shared = monitor.by_group.get(group) or self._link_monitors(group)

        patience = self.settings.patience_within(timeout)
        watchdog = _C.Watchdog(shared.peer_monitor, patience, timeout, handle_of(log))
        watchdog.set_holder(self._holder)

        store = c10d.PrefixStore(str(watchdog.wrapper()), shared.store)
        rendezvous = Rendezvous(group, store, watchdog)
        try:
            requests = rendezvous.gather(self._request())
            self._refuse_problems(requests)
            if first := self._first_of_crossed(requests):
                return first
            self.transport, links = self._connect_ranks(rendezvous, shared.gloo, requests)
        except BaseException as error:
            # All ranks come to our own errors by themselves. Any other must be made known.
            leave = watchdog.leave if isinstance(error, _C.Error) else watchdog.leave_in_exchange
            leave("failed to set up the wrapper")
            raise
        shared.gloo.delete_address_keys()
        _unconnected.pop(self._serial, None)
        self.store = store
        message = f"CPU tensors travel over {self.transport}"
        record(log, "transport", message, {"transport": self.transport})

        if self._holder == _C.Holder.WRAPPER:
            watch_collectives(group, shared, patience, self._has_accelerator, log)
            _trace.follow(log, self.settings.trace, group, watchdog.wrapper())
        self._connection = links, watchdog, group
        return None

    def _link_monitors(self, group: dist.ProcessGroup) -> GroupMonitor:
        log, rank, size = self._log, group.rank(), group.size()
        devices = groups.gloo_devices(group)
        interfaces = len(devices) if devices else 1
        links = min(size, monitor.MOST_FULLY_LINKED)
        members = introduce(group, self.settings.host, links * interfaces, log)

        if groups.store_of(group) is None:
            groups.use_store(group, _new_store(group, members, log))
        # A store can outlive a job that was restarted, so keys get a prefix that is new each time.
        store = groups.bounded_store(group, members.nonce)
        own_store = c10d.PrefixStore("monitor", store)
        visible = {r: (p.pid, p.started) for r, p in enumerate(members.processes) if p.is_visible}
        check = bool if devices else ProcessCheck(own_store, visible, log)
        rendezvous = Rendezvous(group, own_store, StoreCheckIn(group, SET_UP, log, check))

        hosts, segment = Hosts.one_each(rank, size), None
        if size > links:
            hosts, segment = monitor.link_within_hosts(rank, members.processes, rendezvous.gather)
            shortage = descriptors.shortage(len(hosts.across) * interfaces)
            descriptors.refuse_if_short(rendezvous.gather(shortage), log)
        if devices:
            factory, backend = gloo.connect_on_known_devices(rendezvous, hosts, devices, log)
        else:
            factory, backend = gloo.connect_on_new_addresses(rendezvous, hosts, members.offers, log)
        all_gather.delete_keys(group)

        sampler = StackSampler(group)
        peers = _C.PeerMonitor(
            backend, hosts.across, segment, hosts.on_host, members.processes, sampler
        )
        monitor.add(group, shared := GroupMonitor(peers, sampler, store, factory))
        return shared

    def _connect_ranks(
        self, rendezvous: Rendezvous, factory: gloo.GlooFactory, requests: list[Any]
    ) -> tuple[str, _C.Topology]:
        hosts = Hosts(rendezvous.group.rank(), [request["host"] for request in requests])
        requested = {request["transport"] for request in requests}
        threads = threads_for([request["cores"] for request in requests])
        name, hosts, segment = topology.choose_transport(
            rendezvous, hosts, requested, threads, self._log
        )
        has_spare_core = topology.has_spare_cores(len(hosts.on_host))
        links = _C.Topology(hosts.rank, hosts.host_of, segment, has_spare_core, threads)
        if name != "shm":
            topology.link_hosts(rendezvous, factory, hosts, links, segment is None, self._log)
        return name, links

    def _request(self) -> dict[str, Any]:
        return {
            "problem": self.settings.problem,
            "transport": self.settings.transport,
            "host": self.settings.host,
            "cores": topology.count_cores(),
            "serial": self._serial,
            "unconnected": sorted(_unconnected),
            "is_on_users_thread": _is_on_users_thread(),
        }

    def _refuse_problems(self, requests: list[Any]) -> None:
        if ranks := [rank for rank, theirs in enumerate(requests) if theirs["problem"]]:
            problem = requests[ranks[0]]["problem"]
            ranks = [rank for rank in ranks if requests[rank]["problem"] == problem]
            raise_logged(self._log, _C.Error(f"on {_C.name_ranks(ranks)}, {problem}"), ranks=ranks)

    def _first_of_crossed(self, requests: list[Any]) -> Bootstrap | None:
        # A copy made on one rank alone shifts that rank's serial numbers, so they are evidence
        # only if all ranks hold the same ones.
        first = requests[0]
        ranks = [
            rank for rank, theirs in enumerate(requests) if theirs["serial"] != first["serial"]
        ]
        if not ranks or any(theirs["unconnected"] != first["unconnected"] for theirs in requests):
            return None
        if any(theirs["is_on_users_thread"] for theirs in requests):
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


def _new_store(group: dist.ProcessGroup, members: Members, log: Logger) -> c10d.Store:
    """Collective, for a group written in Python that has none. Rank 0 keeps it."""
    if group.size() == 1:
        return c10d.HashStore()
    address = next(iter(members.offers[0].addresses), "localhost")
    server = None
    if group.rank() == 0:
        server = c10d.TCPStore(address, 0, None, True, _NEW_STORE_TIMEOUT, wait_for_workers=False)
    with StoreCheckIn(group, SET_UP, log) as check_in:
        port = all_gather.all_gather(group, server and server.port, check_in)[0]
    return server or c10d.TCPStore(address, port, timeout=_NEW_STORE_TIMEOUT)


def refuse_on_all_ranks(error: Exception, group: dist.ProcessGroup | None, log: Logger) -> NoReturn:
    """Raise a constructor's error, after telling the ranks of ``group`` that wait for this one."""
    if group is not None:
        bootstrap = Bootstrap(group, log, _C.Holder.WRAPPER)
        bootstrap.settings = dataclasses.replace(bootstrap.settings, problem=str(error))
        with contextlib.suppress(_C.Error):  # which logs it, and is what the other ranks raise
            bootstrap.connect()
        raise error
    raise_logged(log, error)
