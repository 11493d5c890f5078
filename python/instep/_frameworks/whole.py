"""A framework's state between two steps, and what instep adds to its checkpoints."""

from __future__ import annotations

import base64
import enum
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from instep._frameworks.generators import States
from instep._state.marks import Copy
from instep._state.parts import Mark

FORMAT = 1


class Stage(str, enum.Enum):
    """How far the framework's loop has come."""

    STEPPED = "after a step"  # and before the evaluation and saves that may be due
    EVALUATED = "after a step's evaluation"
    READY = "before a step"
    EPOCH_END = "at an epoch's end"


About = dict[str, Any]  # JSON: stage, step, epoch, batches, and what the framework adds


class Whole(NamedTuple):
    """All of a checkpoint. Its large tensors are the live ones."""

    about: About
    rows: Sequence[States]  # by rank
    marks: Mapping[str, Mark | Copy]

    def check(self) -> None:
        for name, mark in self.marks.items():
            mark.check(f"the {name}")

    def text(self, token: str) -> str:
        """Ranks have most of their states in common, so each is stored once."""
        numbers: dict[bytes, int] = {}
        rows = [{k: numbers.setdefault(v, len(numbers)) for k, v in r.items()} for r in self.rows]
        states = [base64.b64encode(state).decode() for state in numbers]
        about = {"format": FORMAT, "token": token, **self.about}
        return json.dumps({**about, "rows": rows, "states": states})


def read(text: str) -> Whole | None:
    """None if a later release wrote it."""
    about = json.loads(text)
    if about.pop("format") != FORMAT:
        return None
    states = list(map(base64.b64decode, about.pop("states")))
    return Whole(about, [{k: states[n] for k, n in row.items()} for row in about.pop("rows")], {})


class Framework(Protocol):
    def describe(self, stage: Stage) -> About:
        """Where the loop is now."""

    def own_states(self) -> States:
        """What each rank has of its own, besides its generators and its place in the data."""

    def usual_path(self, about: About) -> Path: ...

    def best_path(self) -> str | None: ...

    def write(self, whole: Whole, path: Path, token: str) -> None:
        """Not collective, and for any thread."""
