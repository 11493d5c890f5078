"""Finds the newest sound checkpoint, and gives every rank its part of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from instep import _C
from instep._checkpoints import files
from instep._checkpoints.folder import Folder, explained, groups_in, numbered_in
from instep._data.cursor import Cursor, Position
from instep._logger import Logger, list_names, record
from instep._recovery import progress
from instep._recovery.rounds import Rounds
from instep._recovery.saving import Saver
from instep._state.packing import Packed
from instep._state.state import TrainingState


class Resume:
    """A checkpoint, kept until the script has run again the code that comes before its position."""

    def __init__(self, path: str, packed: Packed, state: TrainingState, rounds: Rounds) -> None:
        self.path = path
        self.about = files.about(packed)
        self.position = Position(*self.about["position"])
        # Whether the launcher has started this very script again, which had got to this Run before.
        is_same_job = self.about.get("job") == progress.launched_job() != ""
        self.is_restart = is_same_job and self.about["run"] >= progress.own().run
        self._packed = packed
        self._state = state
        self._rounds = rounds

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise _C.Error(
                f"the checkpoint {self.path} does not fit this run: {error}\n"
                "To start afresh, pass another folder as checkpoint."
            ) from error

    def check(self, cursor: Cursor) -> list[str]:
        """Collective. Returns what the script has changed since."""

        def check_own() -> list[str]:
            with self._explained():
                notes = cursor.adopt(self.about["sampler"], self.is_restart)
                self._take_own()
                return notes + self._state.check(
                    self._packed, self.about["stateful"], self.is_restart
                )

        return self._rounds.attempt(check_own)

    def _take_own(self) -> None:
        state, rank, size = self._state, self._rounds.rank, self._rounds.size
        differing: dict[str, list[str]] = self.about.get("differing", {})
        whole, before = self._packed, self.about.get("ranks", size)
        self._packed = {key: tensor for key, tensor in whole.items() if not key.startswith("rank")}
        if before == size:
            self._packed |= {
                key: whole[f"rank{rank}/{key}"] for key in differing.get(str(rank), ())
            }
            return
        keys = [key for keys in differing.values() for key in keys]
        keys += [key for key in self._packed if key.startswith("loader#")]
        fixed = (
            key for key in keys if not state.can_move(key, self.about.get("is_in_stream", False))
        )
        if names := list(dict.fromkeys(map(state.describe, fixed))):
            raise ValueError(
                f"each of its {before} ranks has its own state of the {list_names(names)}, and "
                f"this job has {size}. Resume on {before} ranks. To allow any number, keep such "
                "state the same on all ranks, or out of Run."
            )
        self._packed.pop("loader#pickle", None)

    def load(self) -> list[torch.Tensor]:
        """Collective. Returns the parameters that have pending gradients."""

        def load_own() -> list[torch.Tensor]:
            with self._explained():
                return self._state.load(self._packed)

        return self._rounds.attempt(load_own)


def find(saver: Saver, state: TrainingState, rounds: Rounds, log: Logger) -> Resume | None:
    """Collective. One rank reads it, so hosts need no shared folder."""
    folder = saver.folder

    def warn(message: str) -> None:
        record(log, "warning", message, {"cause": "checkpoint"})

    def read() -> tuple[Path, Packed] | None:
        if not saver.is_writer:
            return None
        with explained(f"the checkpoints in {folder.path} cannot be read"):
            _require_same_groups(folder)
            return folder.newest_sound(warn)

    found = rounds.attempt(read)
    offers: list[Any] = rounds.gather(found and [files.about(found[1])["position"], str(found[0])])
    if not any(offers):
        return None
    source = max(range(rounds.size), key=lambda rank: offers[rank][0] if offers[rank] else [])
    packed = found[1] if found and source == rounds.rank else None
    del found
    return Resume(offers[source][1], rounds.peers.broadcast(packed, source), state, rounds)


def _require_same_groups(folder: Folder) -> None:
    """Otherwise the run would find nothing of its own there, and start afresh in silence."""
    groups = {path: numbered_in(path) for path in groups_in(folder.root)}
    if folder.path == folder.root:
        is_alike = not any(groups.values())
    else:
        newest = (list(found.values())[-1] for found in groups.values() if found)
        sizes = {_job_size(path) for path in newest}
        is_alike = not numbered_in(folder.root) and sizes <= {None, dist.get_world_size()}
    if not is_alike:
        raise _C.Error(
            f"the checkpoints in {folder.root} are of a job with other process groups. Resume on "
            "the same ranks and groups, or pass another folder as checkpoint."
        )
    if groups and all(groups.values()) and not set.intersection(*map(set, groups.values())):
        raise _C.Error(
            f"the groups in {folder.root} have no checkpoint of the same step, so they cannot "
            "resume together. Give groups that train apart a folder each."
        )


def _job_size(path: Path) -> int | None:
    with contextlib.suppress(files.DamagedError):
        size: int = files.about(files.read(path, files.read_index(path), ["run"]))["world"]
        return size
    return None
