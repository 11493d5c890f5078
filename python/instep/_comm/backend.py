"""The c10d backend "instep": ``init_process_group("instep")``."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import monitor
from instep._comm.bootstrap import Bootstrap
from instep._compat.backend_plugins import hide_from_default_choice
from instep._logger import logger_for_rank

NAME = "instep"


def register() -> None:
    hide_from_default_choice(NAME)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: object) -> Any:
    """Collective."""
    store, rank, size = options.store, options.group_rank, options.group_size
    gloo = dist.ProcessGroupGloo(store, rank, size, options.timeout)
    # The set-up wants a whole group, and the one that this backend is for is not ready.
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), c10d.ProcessGroup.BackendType.GLOO, gloo)
    log = logger_for_rank((options.global_ranks_in_group or range(size))[rank])
    topology, watchdog = Bootstrap(log).connect(group)
    backend, stopper = _C.make_backend(topology, watchdog, gloo, (group, log))
    monitor.before_closing(group, stopper)
    return backend
