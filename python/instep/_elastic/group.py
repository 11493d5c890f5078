"""The default process group of an elastic job: one object, over a series of connections.

After a failure the group is interrupted. Its survivors reconnect at their next collective, but keep
their old numbers, and the wrappers stay alone, until ``exchange`` ends the step.

No collective ends on any rank before all have entered it, so ranks are at most one apart. Each
keeps its last result, for a rank that lost the end of that collective.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.peers import Peers, to_bytes, to_tensor
from instep._ddp import registry
from instep._elastic import membership
from instep._elastic.connection import Connection, Options
from instep._elastic.link import Link
from instep._elastic.membership import Proposal
from instep._elastic.recovery import Recovery
from instep._logger import Event, Logger, listeners, record

# The causes of errors that another rank or the network is to blame for.
LOSSES = ("lost", "left", "failed", "timeout", "backend")
_T = TypeVar("_T")
_NOTHING: Any = object()


class Loop(Protocol):
    """The training loop of a Run."""

    is_open: bool  # the script is in its body

    def on_interruption(self) -> None: ...


class _Guard:
    """Interrupts the group in place of such an error."""

    def __init__(self, group: ElasticGroup, recovery: Recovery) -> None:
        self._group = group
        self._recovery = recovery
        self._cause = ""

    def on_event(self, _: Logger, event: Event) -> None:
        if event.kind == "error":
            self._cause = event.data.get("cause", "")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        is_loss = isinstance(error, _C.PeerLostError) or (
            isinstance(error, _C.DesyncError) and self._cause in LOSSES
        )
        if not is_loss or self._recovery.error is not None:
            return False
        self._group.interrupt(is_timeout=self._cause == "timeout")
        return True


class ElasticGroup(groups.Replaceable):
    """A newcomer is a group of one until its Run begins to train."""

    def __init__(self, link: Link, options: Options) -> None:
        founders = link.directory["founders"]
        self.is_newcomer = link.name not in founders
        first = [link.name] if self.is_newcomer else founders
        self._numbering = membership.founder(link.name, first).proposal
        self._is_hidden = self.is_newcomer
        self.link = link
        super().__init__(*self.place())  # type: ignore[call-arg, arg-type]
        self.timeout = options.timeout.total_seconds()
        self.has_been_interrupted = False
        self.loop: Loop | None = None
        self._options = options
        self._recovery = Recovery(link, options)
        self.guard = guard = _Guard(self, self._recovery)
        listeners.append(guard.on_event)
        self._connection: Connection | None = None
        self._is_intact = False
        self._calls: int | None = None if self.is_newcomer else 0
        self._result: Any = None  # of the last call

    def start(self) -> None:
        """Collective among the first members."""
        if not self.is_newcomer:
            self._recovery.found()
            self.exchange(b"start")
            self.has_been_interrupted = False

    # The members.

    def place(self) -> tuple[int, int]:
        members = self._numbering.members
        return members.index(self.link.name), len(members)

    def rank(self) -> int:
        return 0 if self._is_hidden else self.place()[0]

    def size(self) -> int:
        return 1 if self._is_hidden else self.place()[1]

    def name(self) -> str:
        return "instep"

    @property
    def is_evicted(self) -> bool:
        return self._recovery.is_evicted

    def is_intact(self) -> bool:
        """Whether the ranks that are connected are those that the script sees."""
        return self._is_intact

    def current(self) -> dist.ProcessGroup:
        if self._connection is not None and self.is_intact() and not self._is_hidden:
            return self._connection.group
        return self._alone.group

    def peers(self) -> Peers:
        assert self._connection is not None, "the group is intact"
        return self._connection.peers

    @functools.cached_property
    def _alone(self) -> Connection:
        name = self.link.name
        proposal = membership.founder(name, [name]).proposal
        connection = Connection(c10d.HashStore(), proposal, name, self._options)
        connection.finish()
        return connection

    def interrupt(self, is_timeout: bool, newcomers: Sequence[str] = ()) -> None:
        self.has_been_interrupted = True
        if (connection := self._connection) is not None:
            self._connection, self._is_intact = None, False
            self._recovery.note_failure(is_timeout, tuple(newcomers))
            connection.close("left to form a new group")
            self._reconnect_wrappers()
        if self.loop is not None:
            self.loop.on_interruption()

    def check_backward(self) -> None:
        """After one. In an interrupted group it has averaged nothing, which only Run makes good."""
        if not (self._is_intact or self._is_hidden or (self.loop and self.loop.is_open)):
            self._recovery.give_up(
                "a rank was lost, and a backward outside the loop over Run.batches() cannot be "
                "repeated.\nUnder --elastic, train in an instep.Run.",
                stops_job=True,
            )

    def admit(self, newcomers: Sequence[str]) -> None:
        """Collective. They take part from the next ``exchange``."""
        self.interrupt(False, newcomers)

    def await_admission(self) -> None:
        self._recovery.await_admission()

    def reveal(self) -> None:
        if self._is_hidden:
            self._is_hidden = self.is_newcomer = False
            self.link.publish({"role": "member"})
            self._show_numbering()

    def exchange(self, mine: bytes) -> tuple[list[bytes], bool]:
        """Collective. See Peers.exchange. Also says whether ranks have got new numbers."""
        messages, proposal = self._repaired(lambda c: (c.peers.exchange(mine), c.proposal))
        self._is_intact = self._connection is not None and self._connection.proposal is proposal
        if proposal is self._numbering or proposal == self._numbering:
            return messages, False
        before, self._numbering = self._numbering, proposal
        self._show_numbering()
        self._report(before)
        return messages, True

    def _show_numbering(self) -> None:
        dist.distributed_c10d._world.pg_group_ranks[self] = {r: r for r in range(self.size())}
        self._reconnect_wrappers()

    def _reconnect_wrappers(self) -> None:
        for reference in list(registry.wrappers.values()):
            if (adapter := reference()) and (adapter.bootstrap.group or dist.group.WORLD) is self:
                adapter.set_group(self)

    def _report(self, before: Proposal) -> None:
        now, label = self._numbering, self.link.label_of
        if self.place()[0] != 0:
            return
        lost = [
            f"rank {rank} ({label(name)}) "
            + ("did not answer within the timeout" if name in now.evicted else "was lost")
            for rank, name in enumerate(before.members)
            if name not in now.members
        ]
        joined = [f"{label(name)} has joined" for name in now.members if name not in before.members]
        news = ", and ".join(lost + joined) or "the ranks have reconnected"
        size = len(now.members)
        message = f"{news}. Going on with {size} rank{'s' * (size > 1)}."
        record(Logger(), "warning", message, {"cause": "members", "world_size": size})

    def end_run(self, error: BaseException | None) -> None:
        """Errors of ours that end a Run are raised on all ranks, so they end the job."""
        if error is None:
            self.link.publish({"role": "finished"})
        elif self._recovery.error is not None or self._is_hidden:
            return
        elif isinstance(error, SystemExit) and error.code == 143:
            self.link.publish({"stop": {"reason": "a rank received SIGTERM.", "status": 143}})
        elif isinstance(error, _C.Error):
            self.link.publish({"stop": {"reason": str(error), "status": 1}})

    def shutdown(self) -> None:
        self.link.publish({"has_left": True})
        if (connection := self._connection) is not None:
            self._connection, self._is_intact = None, False
            connection.close("destroyed its process group", is_failure=False)

    # Collectives.

    def _repaired(self, call: Callable[[Connection], _T]) -> _T:
        result = _NOTHING
        while result is _NOTHING:
            if self._recovery.error is not None:
                raise self._recovery.error
            with self.guard:
                result = self._reconnect() if self._connection is None else call(self._connection)
        self._count(result)
        return result  # type: ignore[no-any-return]

    def _count(self, result: object) -> None:
        assert self._calls is not None
        self._calls, self._result = self._calls + 1, result

    def _reconnect(self) -> Any:
        """Returns the result of this rank's call, if another rank has it."""
        self._connection = connection = self._recovery.connect()
        texts = connection.peers.exchange(b"%d" % (-1 if self._calls is None else self._calls))
        self._recovery.note_connected()
        counts = [int(text) for text in texts] or [self._calls or 0]
        mine, most = self._calls, max(counts)
        if mine is None:
            self._calls = mine = most
        if most - 1 not in counts or most == 0:
            return _NOTHING
        root = counts.index(most)
        sent = (
            {"result": to_tensor(pickle.dumps(self._result))} if connection.rank == root else None
        )
        self._result = pickle.loads(to_bytes(connection.peers.broadcast(sent, root)["result"]))
        return _NOTHING if mine == most else self._result

    def _in_place(
        self, name: str, tensors: Sequence[torch.Tensor], options: Any, root: str = ""
    ) -> Any:
        """Runs on copies, since a failure would leave the inputs half reduced."""
        if self._is_hidden or not all(tensor.is_cpu for tensor in tensors):
            return self._unrepairable(name, tensors, options)
        options.asyncOp = False

        def call(connection: Connection) -> list[torch.Tensor]:
            copies = [tensor.detach().clone() for tensor in tensors]
            if name == "broadcast":
                if root not in connection.proposal.members:
                    self._give_up(name)
                options.rootRank = connection.proposal.members.index(root)
            # Every rank must hold the result, since any may have to pass it on.
            if name == "reduce":
                _wait(connection.for_cpu.allreduce(copies, options.reduceOp))
            else:
                _wait(getattr(connection.for_cpu, name)(copies, options))
            return copies

        results = self._repaired(call)
        if name != "reduce" or root == self.link.name:
            with torch.no_grad():
                for tensor, result in zip(tensors, results, strict=True):
                    tensor.copy_(result)
        return _finished(tensors)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:  # type: ignore[override]
        if not isinstance(opts, dist.AllreduceOptions):  # the overloads that take an operation
            operation, opts = opts if op is None else op, dist.AllreduceOptions()
            if operation is not None:
                opts.reduceOp = operation
        return self._in_place("allreduce", _as_list(tensors), opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._in_place("allreduce_coalesced", tensors, opts)

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._in_place("reduce", tensors, opts, self._name_of(opts.rootRank))

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._in_place("broadcast", tensors, opts, self._name_of(opts.rootRank))

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_hidden:
            options = dist.BarrierOptions()
            options.asyncOp, options.device = False, torch.device("cpu")
            self._repaired(lambda connection: _wait(connection.for_cpu.barrier(options)))
        return _finished([])

    def _name_of(self, rank: int) -> str:
        if self._is_hidden:
            return self.link.name
        if not 0 <= rank < self.size():
            raise ValueError(f"there is no rank {rank}: the group now has {self.size()}.")
        return self._numbering.members[rank]

    def _unrepairable(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Its result needs every rank, or it runs on an accelerator."""
        connection = self._alone if self._is_hidden else self._connection
        if connection is None or not (self._is_hidden or self.is_intact()):
            self._give_up(name)
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        device = next((t.device for t in leaves if isinstance(t, torch.Tensor)), None)
        is_cpu = device is None or device.type == "cpu"
        with self.guard:
            work = getattr(connection.for_cpu if is_cpu else connection.group, name)(
                *args, **kwargs
            )
            if name in _POINT_TO_POINT:
                return work
            _wait(work)
            if device is not None and not is_cpu:  # or a later read could hang, unwatched
                connection.peers.await_device(device)
            if not self._is_hidden:
                self._count(None)
            return work
        self._give_up(name)

    def _give_up(self, name: str) -> NoReturn:
        self._recovery.give_up(
            f"a rank was lost, and the script's {name.strip('_')} cannot be completed without it.\n"
            "Only reductions, barriers and a live rank's broadcasts can, and only on CPU tensors.",
            stops_job=True,
        )


_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_NEED_EVERY_RANK = ("gather", "scatter", "alltoall", "all_to_all")
for _name, _method in vars(dist.ProcessGroup).items():
    if _name in _POINT_TO_POINT or any(word in _name for word in _NEED_EVERY_RANK):
        setattr(ElasticGroup, _name, functools.partialmethod(ElasticGroup._unrepairable, _name))


def _as_list(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _finished(tensors: Sequence[torch.Tensor]) -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(list(tensors))
    return c10d._create_work_from_future(future)
