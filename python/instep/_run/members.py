"""How a run reaches the other ranks, when those are fixed and when they are not."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from instep import _C
from instep._comm import groups
from instep._comm.peers import Peers
from instep._elastic.group import ElasticGroup, Loop
from instep._logger import Logger


class FixedMembers:
    """Any failure ends the run."""

    can_recover = False
    is_newcomer = False
    has_been_interrupted = False
    may_save = True
    fewest = 1

    def __init__(self, group: dist.ProcessGroup, log: Logger) -> None:
        self._group = group
        self._peers = Peers(group, log)
        self.timeout = groups.timeout_of(group)
        self.guard: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def rank(self) -> int:
        return self._group.rank()

    def size(self) -> int:
        return self._group.size()

    def is_intact(self) -> bool:
        return True

    def peers(self) -> Peers:
        return self._peers

    def exchange(self, mine: bytes) -> tuple[list[bytes], bool]:
        """All ranks' messages, or none if they are equal, and whether the members are new."""
        return self._peers.exchange(mine), False

    def waiting(self) -> Sequence[str]:
        return ()

    def admit(self, newcomers: Sequence[str]) -> None:
        """Nobody is ever waiting."""

    def enter(self, loop: Loop) -> None:
        """A failure raises instead."""

    def begin_training(self) -> None:
        """The script has been among the ranks from its start."""

    def leave(self, error: BaseException | None) -> None:
        del self._peers

    def free_device(self, device: torch.device) -> None:
        """A collective that waits for a lost rank would hold up every copy from the device."""
        groups.abort_on(self._group, device)


class ChangingMembers:
    """A failure interrupts the group, whose survivors meet at their next exchange."""

    can_recover = True

    def __init__(self, group: ElasticGroup) -> None:
        self._group = group
        self.is_newcomer = group.is_newcomer
        self.fewest = group.link.fewest_ranks
        self.timeout = group.timeout
        self.guard = group.guard
        self.is_intact = group.is_intact
        self.peers = group.peers
        self.exchange = group.exchange
        self.waiting = group.link.waiting
        self.admit = group.admit

    @property
    def has_been_interrupted(self) -> bool:
        return self._group.has_been_interrupted

    @property
    def may_save(self) -> bool:
        return not self._group.is_evicted

    def rank(self) -> int:
        return self._group.place()[0]

    def size(self) -> int:
        return self._group.place()[1]

    def enter(self, loop: Loop) -> None:
        self._group.loop = loop
        if self.is_newcomer:
            self._group.await_admission()

    def begin_training(self) -> None:
        self._group.reveal()

    def leave(self, error: BaseException | None) -> None:
        self._group.loop = None
        self._group.end_run(error)

    def free_device(self, device: torch.device) -> None:
        self._group.interrupt(is_timeout=False)


Members = FixedMembers | ChangingMembers


def members_of(group: dist.ProcessGroup, log: Logger) -> Members:
    return ChangingMembers(group) if isinstance(group, ElasticGroup) else FixedMembers(group, log)


def is_loss(error: BaseException) -> bool:
    """Whether the cause is another rank, so that this one's state is sound."""
    if isinstance(error, _C.Error):
        return isinstance(error, _C.PeerLostError | _C.DesyncError)
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    module = "" if trace is None else trace.tb_frame.f_globals.get("__name__", "")
    return isinstance(error, RuntimeError) and module.startswith("torch.distributed")
