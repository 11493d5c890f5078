"""Which transport carries CPU tensors, on how many threads, and its links between hosts."""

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
from instep._comm.rendezvous import Rendezvous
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


def choose_transport(
    rendezvous: Rendezvous, hosts: Hosts, requested: set[str], threads: int, log: Logger
) -> tuple[str, Hosts, _C.Segment | None]:
    """Collective. Its name, the ranks that share memory under it, and this host's segment.

    ``requested`` has the ranks' values of INSTEP_TRANSPORT.
    """
    group, count = rendezvous.group, len(hosts.names)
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
        return "c10d", Hosts.one_each(group.rank(), group.size()), None
    return "shm" if count == 1 else "shm+c10d", hosts, segment


def link_hosts(
    rendezvous: Rendezvous,
    factory: GlooFactory,
    hosts: Hosts,
    topology: _C.Topology,
    may_borrow: bool,
    log: Logger,
) -> None:
    """Collective. Joins the n-th ranks of all hosts, for as many n as the smallest host has."""
    group, host, count = rendezvous.group, hosts.host_of[hosts.rank], len(hosts.names)
    connections = count * (2 + len(factory.devices))
    descriptors.refuse_if_short(rendezvous.gather(descriptors.shortage(connections)), log)

    def gloo(name: str, threads: int) -> dist.ProcessGroupGloo:
        store = _C.polling_store(f"{name}{hosts.local_rank}", rendezvous.store)
        return factory.make_watched(rendezvous.waiter, store, threads, host, count)

    if hosts.local_rank == 0:
        topology.link_headers(gloo("headers", 1))
    if may_borrow and groups.carries_cpu_without_gloo(group):
        topology.borrow_data(group)
    elif hosts.local_rank < hosts.fewest_ranks:
        topology.link_data(gloo("data", _COLLECTIVES_IN_FLIGHT), gloo("in order", 1))
    # Gloo fails on a rank that is still connecting if another has already gone on and exited.
    rendezvous.gather(None)
