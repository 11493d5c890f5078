"""Chooses how ranks will reach each other, together with them, and makes the connections."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from instep import _C
from instep._comm import descriptors, groups
from instep._comm.gloo import GlooFactory
from instep._comm.hosts import Hosts
from instep._comm.store_rendezvous import StoreRendezvous
from instep._logger import Logger, raise_logged, record

# Gloo idles between the messages of one collective. Several at once keep the link full.
_COLLECTIVES_IN_FLIGHT = 4
_MOST_THREADS = 8  # each has two slots of shared memory


def has_spare_cores(ranks: int) -> bool:
    """Whether each rank could run a thread beside its training threads without displacing any."""
    return len(os.sched_getaffinity(0)) >= ranks * (torch.get_num_threads() + 1)


def count_cores() -> tuple[int, int, int]:
    """This rank's intra-op threads, how many cores it may use, and the first of those."""
    cores = os.sched_getaffinity(0)
    return torch.get_num_threads(), len(cores), min(cores)


def threads_for(counts: Sequence[Sequence[int]]) -> int:
    """How many threads each rank of one host can move data on, without displacing another's."""
    sharers = collections.Counter(first for _, _, first in counts)
    each = (min(threads, cores // sharers[first]) for threads, cores, first in counts)
    return max(1, min(_MOST_THREADS, *each))


def connect_ranks(
    rendezvous: StoreRendezvous,
    gloo: GlooFactory,
    names: Sequence[str],
    requested: set[str],
    threads: int,
    log: Logger,
) -> tuple[str, _C.Topology]:
    """Also returns the transport's name. ``requested`` has the ranks' INSTEP_TRANSPORT values."""
    group = rendezvous.group
    hosts = Hosts(group.rank(), names)
    count = len(hosts.names)
    segment, obstacle = None, ""
    if groups.is_written_in_python(group):  # whose all-reduce may do anything
        obstacle = "the process group is written in Python"
    elif "c10d" in requested:
        obstacle = "another rank has INSTEP_TRANSPORT=c10d"
    elif count > 1 and ("shm" in requested or count == group.size()):
        first, second, *_ = hosts.names
        obstacle = f"the ranks are on {count} hosts, {first} and {second} among them"
    else:
        size = _C.segment_bytes(hosts.rank, hosts.host_of, threads)
        segment, obstacle = hosts.share_memory(size, rendezvous.gather)
        if obstacle and "shm" not in requested and group.rank() == 0:
            message = f"falling back to the slower c10d transport, because {obstacle}."
            record(log, "warning", message, {"cause": "fallback"})
    if obstacle and "shm" in requested:
        raise_logged(
            log, _C.Error(f"INSTEP_TRANSPORT=shm cannot be used, because {obstacle}. Use auto.")
        )

    if segment is None:
        name, hosts = "c10d", Hosts(group.rank(), range(group.size()))
    else:
        name = "shm" if count == 1 else "shm+c10d"
    has_spare = has_spare_cores(len(hosts.on_host))
    topology = _C.Topology(hosts.rank, hosts.host_of, segment, has_spare, threads)
    if name != "shm":
        connections = len(hosts.names) * (2 + len(gloo.devices))
        descriptors.refuse_if_short(rendezvous.gather(descriptors.shortage(connections)), log)
        _link_hosts(rendezvous, gloo, hosts, topology, may_borrow=segment is None)
    return name, topology


def _link_hosts(
    rendezvous: StoreRendezvous,
    factory: GlooFactory,
    hosts: Hosts,
    topology: _C.Topology,
    may_borrow: bool,
) -> None:
    """Joins the n-th ranks of all hosts, for as many n as the smallest host has."""
    group, host, count = rendezvous.group, hosts.host_of[hosts.rank], len(hosts.names)

    def gloo(name: str, threads: int) -> dist.ProcessGroupGloo:
        store = _C.polling_store(f"{name}{hosts.local_rank}", rendezvous.store)
        return factory.make_watched(rendezvous.watchdog, store, threads, host, count)

    if hosts.local_rank == 0:
        topology.link_headers(gloo("headers", 1))
    if may_borrow and groups.carries_cpu_without_gloo(group):
        topology.borrow_data(group)
    elif hosts.local_rank < hosts.fewest_ranks:
        topology.link_data(gloo("data", _COLLECTIVES_IN_FLIGHT), gloo("in order", 1))
    # Gloo fails on a rank that is still connecting if another has already gone on and exited.
    rendezvous.gather(None)
