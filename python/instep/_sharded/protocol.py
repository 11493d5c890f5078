"""How the ranks of one sharded optimizer communicate, and check that their calls match."""

from __future__ import annotations

import contextlib
import hashlib
import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep import _C, _unpickle
from instep._comm.bootstrap import Bootstrap
from instep._logger import Logger, raise_logged
from instep._sharded.partition import ShardRange
from instep._sharded.sharded_param import ShardedParam

_MOST_NAMES = 6
CHECKPOINT_ADVICE = (
    "OSS.state_dict() gathers the state, so every rank must call it. To save on one rank, first\n"
    "call consolidate_state_dict() on all."
)


class OptimizerCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # which all ranks must agree on
    own: Any = None  # which they need not


class OptimizerProtocol:
    """What the optimizer says over its communicator. Its methods are collective."""

    def __init__(self, group: dist.ProcessGroup, log: Logger) -> None:
        self._group = group
        self._log = log
        self._bootstrap = Bootstrap(group, log, _C.Holder.OPTIMIZER)
        self._comm = self._bootstrap.new_communicator()
        self._call = ""
        self._gathers = 0
        self._layout: list[tuple[str, str]] = []
        self._devices: list[torch.device] = []
        self.digest = ""

    def describe(
        self, sharded_params: Sequence[ShardedParam], kind: str, broadcasts_fp16: bool
    ) -> None:
        """Say what all ranks must have in common. This is not collective."""
        for sharded in sharded_params:
            self.use_device(sharded.param.device)
        self._layout = [("optim", kind), ("broadcast_fp16", str(broadcasts_fp16))]
        self._layout += [(sharded.name, sharded.describe()) for sharded in sharded_params]
        self.digest = hashlib.sha256(repr([v for _, v in self._layout]).encode()).hexdigest()[:16]

    def use_device(self, device: torch.device) -> None:
        """This is not collective."""
        if device not in self._devices:
            self._devices.append(device)

    def begin(self, call: OptimizerCall | None) -> list[OptimizerCall | None]:
        """Every rank's call, which is None on a rank that has joined."""
        self._call = f"OSS.{call.name}" if call else "OSS, in join()"
        digests, received = zip(*self.gather((self.digest, call)), strict=True)
        calls = [c and OptimizerCall(c[0], tuple(c[1]), c[2]) for c in received]
        if len(set(digests)) > 1:
            self._report_layouts()
        active = [theirs for theirs in calls if theirs is not None]
        if any(repr(theirs[:2]) != repr(active[0][:2]) for theirs in active if theirs != active[0]):
            self._report_calls(calls)
        return calls

    def end(self) -> None:
        if self._group.size() > 1:
            self._comm.count_call()

    def set_updating(self, is_updating: bool) -> None:
        """Whether parameters have changed here and not been gathered. This is not collective."""
        self._comm.set_updating(is_updating)

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's JSON value. Unless all are equal, tuples arrive as lists."""
        return self._gather(mine, json.dumps(mine, default=repr).encode(), json.loads)

    def gather_objects(self, mine: Any, *classes: type) -> list[Any]:
        """For checkpoints. Peers may send plain data, ``classes``, and those that ``mine`` has."""
        return self._gather(
            mine, pickle.dumps(mine), lambda data: _unpickle.loads(data, lambda: [mine, classes])
        )

    def _gather(self, mine: Any, encoded: bytes, decode: Callable[[bytes], Any]) -> list[Any]:
        if self._group.size() == 1:
            return [mine]
        self._gathers += 1
        differing = self._comm.agree(self._call, self._devices, encoded)
        return list(map(decode, differing)) or [mine] * self._group.size()

    def read(self, value: torch.Tensor) -> Any:
        """``value.item()``, which may wait for a collective that a lost rank never ran."""
        if not value.is_cpu and self._group.size() > 1:
            self._comm.await_device(value.device)
        return value.item()

    @contextlib.contextmanager
    def moving_tensors(self) -> Iterator[None]:
        """Around a gather and the ``all_gather`` calls that follow from it.

        Ranks do not compare those calls, so one that raises among them has to tell the others.
        """
        before = self._gathers
        try:
            yield
        except BaseException:
            if self._gathers != before:
                self._comm.abort_call()
            raise

    def all_gather(
        self,
        tensors: Sequence[tuple[torch.Tensor, Sequence[ShardRange]]] = (),
        params: Sequence[ShardedParam] = (),
    ) -> None:
        """Overwrites each range of each tensor and parameter with its owner's values."""
        if self._group.size() > 1:
            _C.all_gather_shards(self._comm, params, tensors)

    def _report_layouts(self) -> None:
        layouts = self.gather(self._layout)
        counts = [f"{len(layout) - 2} parameters" for layout in layouts]
        rows = [("the optimizer", counts)]
        rows += [(row[0][0], [value for _, value in row]) for row in zip(*layouts, strict=False)]
        rows = [(name, values) for name, values in rows if len(set(values)) > 1]
        # One tensor of another size shifts the owners of many, so the causes go first.
        rows.sort(key=lambda row: len({value.partition(", owned")[0] for value in row[1]}) == 1)
        text = "".join(
            f"  {name}\n{_C.format_by_rank(v, '    ')}" for name, v in rows[:_MOST_NAMES]
        )
        error = _C.MismatchError(
            f"ranks do not hold the same sharded optimizer.\n{text}Give OSS the same parameters in "
            "the same order on every rank, with the same ones frozen."
        )
        raise_logged(self._log, error, "mismatch", names=[name for name, _ in rows])

    def _report_calls(self, calls: Sequence[OptimizerCall | None]) -> None:
        def describe(call: OptimizerCall | None) -> str:
            if call is None:
                return "out of data, in join()"
            arguments = (
                f"{len(t)} gradients" if isinstance(t, list) else repr(t) for t in call.arguments
            )
            return f"OSS.{call.name}({', '.join(arguments)})"

        is_saving = any(call and call.name == "state_dict" for call in calls)
        advice = "Every rank must call the optimizer's methods alike, and in the same order."
        error = _C.DesyncError(
            "ranks are in different calls of a sharded optimizer.\n"
            + _C.format_by_rank(list(map(describe, calls)), "  ")
            + (CHECKPOINT_ADVICE if is_saving else advice)
        )
        raise_logged(self._log, error, "calls")
