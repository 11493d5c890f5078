"""The c10d backend "instep": ``init_process_group("instep")``."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from instep import _C
from instep._comm import descriptors, groups, monitor
from instep._comm.bootstrap import Bootstrap
from instep._comm.gloo import address_keys
from instep._compat.backend_plugins import hide_from_default_choice, other_custom_backends
from instep._logger import logger_for_rank, raise_logged

NAME = "instep"


def register() -> None:
    hide_from_default_choice(NAME)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: object) -> Any:
    """Collective."""
    ranks = options.global_ranks_in_group or range(options.group_size)
    me = ranks[options.group_rank]
    log = logger_for_rank(me)
    if others := ",".join(other_custom_backends(NAME)):
        problem = (
            f'a process group cannot have both "cpu:{NAME}" and "{others}": torch counts each as a '
            "custom backend, and would send all tensors to the first.\n"
            f'Use "cpu:gloo,{others}". For CPU collectives on this backend, add a group with '
            f'new_group(backend="{NAME}").'
        )
        raise_logged(log, _C.Error(problem), "argument")
    # Only this rank can be told, since nothing is connected yet.
    descriptors.refuse_if_short([""] * me + [descriptors.shortage(len(ranks))], log)
    # The set-up wants a whole group, and the one that this backend is for is not ready.
    group = groups.from_store(options.store, ranks, me, options.timeout)
    bootstrap = Bootstrap(group, log, _C.Holder.BACKEND)
    comm = bootstrap.new_communicator()
    gloo = groups.backend_for(group, torch.device("cpu"))
    backend, stopper = _C.make_backend(comm, gloo, (group, log))
    monitor.by_group[group].stoppers.append(stopper)
    devices = len(groups.gloo_devices(group) or ())
    groups.delete_keys(options.store, address_keys(options.group_rank, devices))
    return backend
