"""All that connects one fixed set of members."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import hashlib
import json
import os
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import backend, groups, monitor
from instep._comm.peers import Peers
from instep._comm.settings import Settings
from instep._elastic.membership import Proposal
from instep._logger import Logger

_TYPES = dist.ProcessGroup.BackendType


@dataclasses.dataclass(frozen=True)
class Options:
    """From the script's call of ``init_process_group``."""

    timeout: datetime.timedelta
    accelerator: str  # such as "cuda:nccl", or empty
    pg_options: Any


class Connection:
    """Making it is collective, and can block for the whole timeout. ``finish`` is watched."""

    def __init__(self, store: c10d.Store, proposal: Proposal, name: str, options: Options) -> None:
        self.proposal = proposal
        self.rank = rank = proposal.members.index(name)
        size = len(proposal.members)
        key = hashlib.sha256(json.dumps(proposal.encode()).encode()).hexdigest()[:16]
        store = _C.polling_store(f"group/{key}", store)
        self._log = Logger()
        self._on_accelerator: dist.ProcessGroup | None = None
        # For the wrappers, and for the script's tensors that are on an accelerator.
        self.group = groups.from_store(store, range(size), rank, options.timeout)
        if options.accelerator:
            self._add_accelerator(store, f"instep-{key}-{size}", options)
        self._monitor = monitor.monitor_for(self.group, Settings.from_environment().host, self._log)
        self._pid = os.getpid()

    def _add_accelerator(self, store: c10d.Store, name: str, options: Options) -> None:
        group = dist.distributed_c10d._new_process_group_helper(
            self.group.size(),
            self.rank,
            [],
            options.accelerator,
            store,
            name,  # type: ignore[arg-type]
            options.pg_options,
            options.timeout,
        )[0]
        assert isinstance(group, dist.ProcessGroup), "every rank is in it"
        self._on_accelerator = group
        dist.distributed_c10d._world.pg_group_ranks[group] = {r: r for r in range(group.size())}
        kind = _TYPES.NCCL if options.accelerator.endswith(":nccl") else _TYPES.CUSTOM
        group._set_default_backend(kind)
        for device in group._device_types:
            self.group._register_backend(device, kind, group._get_backend(device))

    def finish(self) -> None:
        """Collective."""
        self.peers = Peers(self.group, self._log)
        self.for_cpu = dist.ProcessGroup(c10d.HashStore(), self.rank, self.group.size())
        self.for_cpu._set_default_backend(_TYPES.CUSTOM)
        made = backend.make(self.group, self._log)
        self.for_cpu._register_backend(torch.device("cpu"), _TYPES.CUSTOM, made)

    def close(self, how: str, is_failure: bool = True) -> None:
        """Ends every wait for this rank on the other ranks, and on its own device."""
        if self._pid != os.getpid():
            return
        for stop in self._monitor.stoppers:
            stop(False)
        self._monitor.peer_monitor.close(how, is_failure)
        if (group := self._on_accelerator) is not None:
            self._on_accelerator = None
            for device in group._device_types:
                groups.abort_on(group, device)
            with contextlib.suppress(ValueError):  # the script has destroyed all groups
                dist.destroy_process_group(group)
