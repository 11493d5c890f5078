"""Keeps one PeerMonitor for each process group, and ends it with the process."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm.gloo import GlooFactory
from instep._comm.hosts import Hosts
from instep._comm.members import Process
from instep._comm.rendezvous import Gather
from instep._comm.stack_sampler import StackSampler

# In a group of up to this many ranks, each rank's monitor is linked to every other's.
MOST_FULLY_LINKED = 8
_MOST_ERROR_CHARACTERS = 300
_MONITORING_TOOL = 4  # one that Python leaves unassigned


@dataclasses.dataclass(eq=False)
class GroupMonitor:
    """What the communicators of one group share."""

    peer_monitor: _C.PeerMonitor
    sampler: StackSampler  # which peer_monitor holds weakly
    store: c10d.Store
    gloo: GlooFactory
    pid: int = dataclasses.field(default_factory=os.getpid)
    # Each is called with whether the process is healthy when it ends, while the monitor still runs.
    stoppers: list[Callable[[bool], None]] = dataclasses.field(default_factory=list)


by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupMonitor] = weakref.WeakKeyDictionary()


def add(group: dist.ProcessGroup, monitor: GroupMonitor) -> None:
    by_group[group] = monitor
    _close_all_at_exit(monitor.pid)


def link_within_hosts(
    rank: int, processes: Sequence[Process], gather: Gather
) -> tuple[Hosts, _C.Segment | None]:
    """Collective. Without the host's segment, each rank counts as a host of its own."""
    hosts = Hosts(rank, [process.host for process in processes])
    # Only /proc shows the death of a rank that is linked through shared memory.
    if all(gather(all(processes[other].is_visible for other in hosts.on_host))):
        size = _C.PeerMonitor.segment_bytes(len(hosts.on_host))
        if segment := hosts.share_memory(size, gather)[0]:
            return hosts, segment
    return Hosts.one_each(rank, len(processes)), None


@functools.cache
def _close_all_at_exit(pid: int) -> None:
    # The monitor's thread calls Python, so it must end before the interpreter does.
    atexit.register(_close_all)
    if multiprocessing.parent_process() is not None:  # which may skip atexit
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        _keep_childs_exception()


def _keep_childs_exception() -> None:
    """From Python 3.12.4 on, multiprocessing drops it before any exit function runs."""

    def on_line(*_: object) -> None:
        if (error := sys.exc_info()[1]) is not None:
            sys.last_value = error

    if (monitoring := getattr(sys, "monitoring", None)) is not None:
        catches = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__
        with contextlib.suppress(ValueError):  # the tool's number is taken, as it is in a fork
            monitoring.use_tool_id(_MONITORING_TOOL, "instep")
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.LINE, on_line)
            monitoring.set_local_events(_MONITORING_TOOL, catches, monitoring.events.LINE)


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
    monitors = [monitor for monitor in by_group.values() if monitor.pid == os.getpid()]
    try:
        for monitor in monitors:
            for stop in monitor.stoppers:
                stop(error is None)
    finally:
        for monitor in monitors:
            monitor.peer_monitor.close(how, error is not None)
