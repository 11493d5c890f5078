"""How the twins of one sharded optimizer talk, and check that they mean the same thing."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep import _C
from instep._comm.bootstrap import Connector
from instep._logger import Logger
from instep._sharded.sharded_param import Member

_MOST_NAMES = 6
CHECKPOINT_ADVICE = (
    "OSS.state_dict() gathers the state, so every rank must call it. To save on one rank, first\n"
    "call consolidate_state_dict() on all."
)


class Call(NamedTuple):
    name: str
    terms: tuple[Any, ...]  # which all ranks must agree on
    own: Any = None  # which they need not


class Line:
    """It connects when it is first used. Its methods are collective."""

    def __init__(self, group: dist.ProcessGroup, log: Logger) -> None:
        self._group = group
        self._log = log
        self._connector = Connector(log)
        self._line: _C.OptimizerLine | None = None
        self._layout: list[tuple[str, str]] = []
        self._devices: list[torch.device] = []
        self.digest = ""

    def describe(self, members: Sequence[Member], kind: str, is_halved: bool) -> None:
        """Say what all ranks must have in common. This is not collective."""
        for member in members:
            self.use_device(member.param.device)
        self._layout = [("optim", kind), ("broadcast_fp16", str(is_halved))]
        self._layout += [(member.name, member.describe()) for member in members]
        self.digest = hashlib.sha256(repr([v for _, v in self._layout]).encode()).hexdigest()[:16]

    def use_device(self, device: torch.device) -> None:
        """Nor is this."""
        if device not in self._devices:
            self._devices.append(device)

    def begin(self, call: Call | None) -> list[Call | None]:
        """Every rank's call, which is None on a rank that has joined and only follows."""
        if self._line is None and self._group.size() > 1:
            wiring, vigil = self._connector.connect(self._group)
            self._line = _C.OptimizerLine(_C.Channel(wiring, vigil, self._group))
        if self._line is not None:
            self._line.begin(f"OSS.{call.name}" if call else "OSS, in join()", self._devices)
        digests, calls = zip(*self.gather((self.digest, call)), strict=True)
        if len(set(digests)) > 1:
            self._report_layouts()
        active = [theirs for theirs in calls if theirs is not None]
        if any(repr(theirs[:2]) != repr(active[0][:2]) for theirs in active if theirs != active[0]):
            self._report_calls(calls)
        return list(calls)

    def end(self) -> None:
        if self._line is not None:
            self._line.end()

    def gather(self, mine: Any) -> list[Any]:
        differing = self._line.compare(pickle.dumps(mine)) if self._line is not None else []
        return list(map(pickle.loads, differing)) or [mine] * self._group.size()

    def broadcast(self, by_owner: Sequence[Sequence[torch.Tensor]]) -> None:
        if self._line is not None:
            self._line.broadcast(by_owner)

    def _report_layouts(self) -> None:
        layouts = self.gather(self._layout)
        counts = [f"{len(layout) - 2} parameters" for layout in layouts]
        rows = [("the optimizer", counts)]
        rows += [(row[0][0], [value for _, value in row]) for row in zip(*layouts, strict=False)]
        rows = [(name, values) for name, values in rows if len(set(values)) > 1]
        # One tensor of another size shifts the owners of many, so the causes go first.
        rows.sort(key=lambda row: len({value.partition(", owned")[0] for value in row[1]}) == 1)
        text = "".join(f"  {name}\n{_C.tabulate(v, '    ')}" for name, v in rows[:_MOST_NAMES])
        error = _C.MismatchError(
            f"ranks do not hold the same sharded optimizer.\n{text}Give OSS the same parameters in "
            "the same order on every rank, with the same ones frozen."
        )
        self._log._raise(error, "mismatch", names=[name for name, _ in rows])

    def _report_calls(self, calls: Sequence[Call | None]) -> None:
        def describe(call: Call | None) -> str:
            if call is None:
                return "out of data, in join()"
            terms = (f"{len(t)} gradients" if isinstance(t, list) else repr(t) for t in call.terms)
            return f"OSS.{call.name}({', '.join(terms)})"

        is_saving = any(call and call.name == "state_dict" for call in calls)
        advice = "Every rank must call the optimizer's methods alike, and in the same order."
        error = _C.DesyncError(
            "ranks are in different calls of a sharded optimizer.\n"
            + _C.tabulate(list(map(describe, calls)), "  ")
            + (CHECKPOINT_ADVICE if is_saving else advice)
        )
        self._log._raise(error, "calls")
