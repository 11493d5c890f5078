"""Starts one PeerMonitor for each process group, and ends it with the process."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import datetime
import functools
import multiprocessing.util
import os
import socket
import sys
import uuid
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._binary.sources import package_digest
from instep._comm import descriptors, groups
from instep._comm.addresses import Offer, make_offer
from instep._comm.all_gather import all_gather, spent_keys
from instep._comm.check_in import SET_UP, ProcessCheck, StoreCheckIn
from instep._comm.gloo import OUTCOME_KEYS, connect_on_known_devices, connect_on_new_addresses
from instep._comm.hosts import Gather, Hosts
from instep._comm.stack_sampler import StackSampler
from instep._logger import Logger, raise_logged
from instep._version import __version__

# In a group of up to this many ranks, each rank's monitor is linked to every other's.
MOST_FULLY_LINKED = 8
_MOST_ERROR_CHARACTERS = 300
_STORE_TIMEOUT = datetime.timedelta(seconds=40)


class GroupMonitor:
    """What the wrappers of one group share. Making it is collective."""

    def __init__(self, group: dist.ProcessGroup, host: str, log: Logger) -> None:
        def gather(mine: object, check: Callable[[], object] = bool) -> list[Any]:
            with StoreCheckIn(group, SET_UP, log, check) as check_in:
                return all_gather(group, mine, check_in)

        store, devices = groups.store_of(group), groups.gloo_devices(group)
        interfaces = len(devices) if devices else 1
        shortage = descriptors.shortage(min(group.size(), MOST_FULLY_LINKED) * interfaces)
        mine = {"shortage": shortage} if shortage else _introduce(host, store, not devices)
        members = gather(mine)
        descriptors.refuse_if_short([member.get("shortage", "") for member in members], log)
        if len(versions := {member["version"] for member in members}) > 1:
            error = _C.MismatchError(
                f"ranks run different versions of instep: {', '.join(sorted(versions))}. "
                "Install the same one on every host."
            )
            raise_logged(log, error, "mismatch")

        def is_visible(member: dict[str, Any]) -> bool:
            """/proc may hide other processes, which must not pass for dead ones."""
            is_here = all(member[key] == mine[key] for key in ("host", "pid_space"))
            return is_here and (
                0 != _C.process_start(member["pid"]) == member["started"]
                or _has_ended(member["pid"])
            )

        processes = [(m["host"], m["pid"], m["started"], is_visible(m)) for m in members]
        # A store can outlive a job that was restarted, so keys get a prefix that is new each time.
        store = store or _new_store(group, members[0]["offer"]["addresses"], gather)
        prefix = f"instep/{members[0]['nonce']}"
        self.store = _C.deadline_store(prefix, store, groups.timeout_of(group))
        self.pid = os.getpid()
        self.stoppers: list[Callable[[bool], None]] = []
        self._sampler = StackSampler(group)
        store = c10d.PrefixStore("monitor", self.store)
        seen = {r: (pid, start) for r, (_, pid, start, shown) in enumerate(processes) if shown}
        check = bool if devices else ProcessCheck(store, seen, log)
        checked = functools.partial(gather, check=check)
        hosts, segment = Hosts(group.rank(), range(group.size())), None
        if group.size() > MOST_FULLY_LINKED:
            real = Hosts(group.rank(), [member["host"] for member in members])
            if segment := _segment_for_monitors(real, seen, checked):
                hosts = real
            shortage = descriptors.shortage(len(hosts.across) * interfaces)
            descriptors.refuse_if_short(checked(shortage), log)
        if devices:
            self.gloo, backend = connect_on_known_devices(group, store, hosts, devices, gather, log)
        else:
            offers = [Offer(**member["offer"]) for member in members]
            self.gloo, backend = connect_on_new_addresses(
                group, store, hosts, offers, checked, check, log
            )
        self.peer_monitor = _C.PeerMonitor(
            backend, hosts.across, segment, hosts.on_host, processes, self._sampler
        )
        _close_all_at_exit(self.pid)
        if group.rank() == 0:
            self.gloo.spent_keys += [(store, key) for key in OUTCOME_KEYS]
            self.gloo.spent_keys += spent_keys(group)


def _segment_for_monitors(hosts: Hosts, seen: Collection[int], gather: Gather) -> _C.Segment | None:
    """Collective. Only /proc shows the death of a rank that is linked through shared memory."""
    if not all(gather(all(rank in seen for rank in hosts.on_host))):
        return None
    return hosts.share_memory(_C.PeerMonitor.segment_bytes(len(hosts.on_host)), gather)[0]


def _introduce(host: str, store: c10d.Store | None, needs_address: bool) -> dict[str, Any]:
    mine: dict[str, Any] = {
        "version": f"{__version__} (sources {package_digest()[:12]})",
        "host": host,
        "pid": os.getpid(),
        "started": _C.process_start(os.getpid()),
        "pid_space": _namespace("pid") if _has_own_proc() else uuid.uuid4().hex,
        "nonce": uuid.uuid4().hex,
    }
    if needs_address:
        network = f"{socket.gethostname()} {_namespace('net')}"
        mine["offer"] = dataclasses.asdict(make_offer(host, network, store))
    return mine


_monitors: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupMonitor] = weakref.WeakKeyDictionary()


def monitor_for(group: dist.ProcessGroup, host: str, log: Logger) -> GroupMonitor:
    """Collective the first time for each group."""
    if group not in _monitors:
        _monitors[group] = GroupMonitor(group, host, log)
    return _monitors[group]


def monitor_of(group: dist.ProcessGroup) -> GroupMonitor:
    return _monitors[group]


def before_closing(group: dist.ProcessGroup, stop: Callable[[bool], None]) -> None:
    """Call ``stop(is_healthy)`` when the process ends, while the group's monitor still runs."""
    _monitors[group].stoppers.append(stop)


def _new_store(group: dist.ProcessGroup, addresses: Sequence[str], gather: Gather) -> c10d.Store:
    """Collective. Rank 0 keeps it, at the first of its ``addresses``."""
    if group.size() == 1:
        return c10d.HashStore()
    address = addresses[0] if addresses else "localhost"
    if group.rank() != 0:
        return c10d.TCPStore(address, gather(None)[0], timeout=_STORE_TIMEOUT)
    store = c10d.TCPStore(address, 0, None, True, _STORE_TIMEOUT, wait_for_workers=False)
    gather(store.port)
    return store


def _has_ended(pid: int) -> bool:
    """Unlike /proc, a signal finds a hidden process too."""
    with contextlib.suppress(OSError):
        return _C.process_start(pid) == 0 and bool(Path(f"/proc/{pid}/stat").read_bytes())
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _has_own_proc() -> bool:
    """Under ``unshare --pid``, /proc may still show the outer namespace's numbers."""
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def _namespace(kind: str) -> str:
    """Equal for processes that share a kernel, and its namespace of that kind."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink(f'/proc/self/ns/{kind}')}"
    except OSError:
        return uuid.uuid4().hex


@functools.cache
def _close_all_at_exit(pid: int) -> None:
    # The monitor's thread calls Python, so it must end before the interpreter does.
    atexit.register(_close_all)
    if multiprocessing.parent_process() is not None:  # which may skip atexit
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def cause_of_exit(error: BaseException | None) -> BaseException | None:
    """What a process crashed with, given the exception that ends it."""
    if isinstance(error, SystemExit):
        return error.__context__ if error.code else None
    return error


def _close_all() -> None:
    error = cause_of_exit(sys.exc_info()[1] or getattr(sys, "last_value", None))
    how = "exited"
    if error is not None:
        text = str(error).partition("\n")[0][:_MOST_ERROR_CHARACTERS]
        how = f"crashed with {type(error).__name__}: {text}".encode(errors="replace").decode()
    monitors = [monitor for monitor in _monitors.values() if monitor.pid == os.getpid()]
    try:
        for monitor in monitors:
            for stop in monitor.stoppers:
                stop(error is None)
    finally:
        for monitor in monitors:
            monitor.peer_monitor.close(how, error is not None)
