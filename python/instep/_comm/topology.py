"""Chooses how ranks will reach each other, together with them, and makes the connections."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import descriptors, groups
from instep._comm.gloo import GlooFactory
from instep._comm.store_rendezvous import StoreRendezvous
from instep._logger import Logger, raise_logged, record

# Gloo idles between the messages of one collective. Several at once keep the link full.
_COLLECTIVES_IN_FLIGHT = 4


def has_spare_cores(ranks: int) -> bool:
    """Whether each rank could run a thread beside its training threads without displacing any."""
    return len(os.sched_getaffinity(0)) >= ranks * (torch.get_num_threads() + 1)


def connect_ranks(
    rendezvous: StoreRendezvous,
    gloo: GlooFactory,
    hosts: Sequence[str],
    requested: set[str],
    log: Logger,
) -> tuple[str, _C.Topology]:
    """Also returns the transport's name. ``requested`` has the ranks' INSTEP_TRANSPORT values."""
    group = rendezvous.group
    numbers = {name: number for number, name in enumerate(dict.fromkeys(hosts))}
    host_of = [numbers[name] for name in hosts]
    segment, obstacle = None, ""
    if groups.is_written_in_python(group):  # whose all-reduce may do anything
        obstacle = "the process group is written in Python"
    elif "c10d" in requested:
        obstacle = "another rank has INSTEP_TRANSPORT=c10d"
    elif len(numbers) > 1 and ("shm" in requested or len(numbers) == group.size()):
        first, second, *_ = numbers
        obstacle = f"the ranks are on {len(numbers)} hosts, {first} and {second} among them"
    else:
        segment, obstacle = _share_memory(rendezvous, host_of)
        if obstacle and "shm" not in requested and group.rank() == 0:
            message = f"falling back to the slower c10d transport, because {obstacle}."
            record(log, "warning", message, {"cause": "fallback"})
    if obstacle and "shm" in requested:
        raise_logged(
            log, _C.Error(f"INSTEP_TRANSPORT=shm cannot be used, because {obstacle}. Use auto.")
        )

    if segment is None:
        name, host_of = "c10d", list(range(group.size()))
    else:
        name = "shm" if len(numbers) == 1 else "shm+c10d"
    topology = _C.Topology(
        group.rank(), host_of, segment, has_spare_cores(host_of.count(host_of[group.rank()]))
    )
    if name != "shm":
        connections = (max(host_of) + 1) * (2 + len(gloo.devices))
        descriptors.refuse_if_short(rendezvous.gather(descriptors.shortage(connections)), log)
        _link_hosts(rendezvous, gloo, host_of, topology, may_borrow=segment is None)
    return name, topology


def _share_memory(rendezvous: StoreRendezvous, host_of: list[int]) -> tuple[_C.Segment | None, str]:
    """This host's segment if every rank has attached its host's, or else why not."""
    rank = rendezvous.group.rank()
    first = host_of.index(host_of[rank])
    size = _C.segment_bytes(rank, host_of)
    segment, problem = None, ""
    if rank == first:
        try:
            segment = _C.Segment.create(size)
        except _C.Error as error:
            problem = str(error)
    handle = rendezvous.gather(segment and segment.handle())[first]
    if handle and rank != first:
        try:
            segment = _C.Segment.attach(handle, size)
        except _C.Error as error:
            problem = str(error)
    for other, theirs in enumerate(rendezvous.gather(problem)):
        if theirs:
            return None, f"rank {other} {theirs}"
    return segment, ""


def _link_hosts(
    rendezvous: StoreRendezvous,
    factory: GlooFactory,
    host_of: list[int],
    topology: _C.Topology,
    may_borrow: bool,
) -> None:
    """Joins the n-th ranks of all hosts, for as many n as the smallest host has."""
    group = rendezvous.group
    host, hosts = host_of[group.rank()], max(host_of) + 1
    place = host_of[: group.rank()].count(host)

    def gloo(name: str, threads: int) -> dist.ProcessGroupGloo:
        store = c10d.PrefixStore(f"{name}{place}", rendezvous.gloo_store)
        return factory.make_watched(rendezvous.watchdog, store, threads, host, hosts)

    if place == 0:
        topology.link_headers(gloo("headers", 1))
    if may_borrow and groups.carries_cpu_without_gloo(group):
        topology.borrow_data(group)
    elif place < min(collections.Counter(host_of).values()):
        topology.link_data(gloo("data", _COLLECTIVES_IN_FLIGHT), gloo("in order", 1))
    # Gloo fails on a rank that is still connecting if another has already gone on and exited.
    rendezvous.gather(None)
