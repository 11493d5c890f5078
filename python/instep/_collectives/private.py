"""A communicator for the differentiable collectives of a Gloo group.

It takes the ranks' signatures and the CPU tensors, since one more of Gloo's collectives for each
call would double the time of a small one. Other backends keep their own traffic.
"""

from __future__ import annotations

import weakref

import torch
import torch.distributed as dist

from instep import _C
from instep._comm import groups
from instep._comm.bootstrap import Bootstrap
from instep._logger import Logger


class PrivateCommunicator:
    """Making one is collective. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._log = Logger()
        bootstrap = Bootstrap(group, self._log, _C.Holder.BACKEND)
        self.comm = bootstrap.new_communicator()
        self.comm.connect()
        self.is_on_one_host = bootstrap.transport == "shm"

    def gather(self, mine: bytes, group: dist.ProcessGroup, what: str) -> list[bytes]:
        self.comm.set_timeout(groups.timeout_of(group))
        differing = self.comm.agree(what, [], mine)
        self.comm.count_call()
        return differing or [mine] * group.size()


by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, PrivateCommunicator] = (
    weakref.WeakKeyDictionary()
)


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    return isinstance(groups.backend_for(group, device), dist.ProcessGroupGloo)


def connect_if_gloo(group: dist.ProcessGroup) -> None:
    """Collective."""
    if group.size() > 1 and is_gloo(group, torch.device("cpu")):
        by_group[group] = PrivateCommunicator(group)
