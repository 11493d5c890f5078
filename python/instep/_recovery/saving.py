"""Saves in which all ranks take part, written while training goes on."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from instep import _C
from instep._checkpoints import files, staging
from instep._checkpoints.folder import Folder, explained, name_of
from instep._data.cursor import Position
from instep._recovery import progress
from instep._recovery.rounds import Rounds
from instep._state.packing import Packed, digest, part_of
from instep._state.state import TrainingState
from instep._tensors import is_dense, to_tensor

SHORTEST_SECONDS, LONGEST_SECONDS = 60.0, 900.0
_STALLS_PER_INTERVAL = 100  # so saves take 1% of the time


def interval_for(stall: float) -> float:
    return min(max(_STALLS_PER_INTERVAL * stall, SHORTEST_SECONDS), LONGEST_SECONDS)


class Saver:
    """``about`` is what every checkpoint of the run says besides its position."""

    def __init__(
        self, folder: Folder, state: TrainingState, rounds: Rounds, save_every: int | None
    ) -> None:
        self.folder = folder
        self.about: dict[str, Any] = {}
        self.is_writer = False  # one rank is, of those that see the same folder
        self.problem = ""  # of a write, for the next round
        self.state = state
        self.rounds = rounds
        self._every = save_every
        self._thread: threading.Thread | None = None
        self._stall = 0.0
        self.note_saved(None)
        # Such as a mask's infinities.
        self._never_finite = {
            f"{name}.{key}"
            for name, part in state.modules.items()
            for key, value in part.state().items()
            if is_dense(value) and not staging.is_finite(value)
        }

    def open(self) -> None:
        """Collective."""
        rounds, folder = self.rounds, self.folder
        token = rounds.gather(os.urandom(6).hex())[0]
        markers = [folder.path / f".rank-{token}-{rank}" for rank in range(rounds.rank + 1)]

        def checked(work: Callable[[], Any]) -> None:
            def explained_work() -> None:
                with explained(f"checkpoints cannot be saved in {folder.path}"):
                    work()

            rounds.attempt(explained_work)

        try:
            checked(folder.create)
            checked(markers[-1].touch)
            self.is_writer = not any(marker.exists() for marker in markers[:-1])
            rounds.gather(None)
        finally:
            with contextlib.suppress(OSError):
                markers[-1].unlink()
        job = progress.launched_job() or token
        checked(lambda: folder.own(f"{token}-{rounds.rank}", job) if self.is_writer else None)

    def close(self) -> None:
        self.wait()
        self.folder.disown()

    def note_saved(self, position: Position | None, first_step: int = 0) -> None:
        self.saved = position
        self._since = time.monotonic()
        self._since_step = first_step if position is None else position.step

    def is_saved(self, position: Position) -> bool:
        return self.saved is not None and self.saved[:2] == position[:2]

    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._since

    def is_due(self, step: int) -> bool:
        if self._every is not None:
            return step // self._every > self._since_step // self._every
        if self.rounds.rank != 0 or step == self._since_step:
            return False
        seconds, interval = self.seconds_unsaved(), interval_for(self._stall)
        if seconds < interval or self.folder.path == self.folder.root:
            return seconds >= interval
        # Groups go by their own clocks, and powers of two still give them steps in common.
        steps = int((step - self._since_step) * interval / seconds)
        return step % (1 << steps.bit_length()) == 0

    def pack(self, without: Callable[[Collection[str]], Packed]) -> Packed:
        """Collective. It packs ``without`` a sharded optimizer's state, except on rank 0."""
        with contextlib.ExitStack() as stack:
            for part in self.state.sharded.values():
                stack.enter_context(part.gathered())
            elsewhere = self.state.sharded if self.rounds.rank else ()
            return self.rounds.attempt(lambda: without(elsewhere))

    def save(
        self,
        pack: Callable[[], Packed],
        position: Position,
        name: str | None = None,
        **about: Any,
    ) -> None:
        """Collective. It returns once the state is copied."""
        began = time.monotonic()
        self.wait()  # for one copy at a time
        packed, differing = self._with_every_ranks_own(pack())
        writes = self.is_writer and not (self.state.sharded and self.rounds.rank)
        if writes:
            sharded = self.state.sharded
            copies = {key for key in packed if part_of(key) in sharded or key.startswith("rank")}
            staged = staging.stage(packed, copies)
            about |= {"differing": differing}
            self._thread = threading.Thread(
                target=self._write_or_note, args=(staged, position, name, about), name="instep save"
            )
            self._thread.start()
        if name is None:
            self.note_saved(position)
            self._stall = time.monotonic() - began

    def _with_every_ranks_own(self, packed: Packed) -> tuple[Packed, dict[int, list[str]]]:
        """Rank 0's state, and under ``rank<number>/`` whatever differs from it."""
        rounds, sharded = self.rounds, self.state.sharded
        if rounds.size == 1:
            return packed, {}
        own = {key: digest(tensor) for key, tensor in packed.items() if part_of(key) not in sharded}
        digests, shared = rounds.gather(own), self.state.keys_of_rank_0()
        apart = [
            [key for key, value in theirs.items() if digests[0].get(key) != value]
            for theirs in digests
        ]
        if not any(apart):
            return packed, {}
        has_other_writers = any(rounds.gather(self.is_writer)[1:]) and not sharded
        whole = dict(packed)
        if has_other_writers:
            keys = {key for keys in apart for key in keys}
            keys.update(key for theirs in digests for key in digests[0] if key not in theirs)
            whole = {key: tensor for key, tensor in packed.items() if key in digests[0]}
            roots = {key: tensor for key, tensor in whole.items() if key in keys}
            whole |= rounds.peers.broadcast(roots, 0, keeps=self.is_writer)
        differing = {}
        for rank, keys_apart in enumerate(apart):
            if its := [key for key in keys_apart if key not in shared]:
                differing[rank] = its
                sent = {key: packed[key].clone() for key in its} if rank == rounds.rank else None
                received = rounds.peers.broadcast(sent, rank, keeps=self.is_writer)
                whole |= {f"rank{rank}/{key}": tensor for key, tensor in received.items()}
        return whole, differing

    def _write_or_note(self, *arguments: Any) -> None:
        try:
            self.write(*arguments)
        except _C.Error as error:
            self.problem = str(error)

    def write(
        self, staged: Packed, position: Position, name: str | None, about: Mapping[str, Any]
    ) -> None:
        """Not collective."""
        where = f"{self.folder.path}, whose last checkpoint is whole"
        with explained(f"step {position.step} could not be saved in {where}"):
            about = {**self.about, **about, "format": files.FORMAT, "position": position}
            staged["run"] = to_tensor(json.dumps({**about, "time": time.time()}).encode())
            self.folder.write(name or name_of(position[:2]), staged, self._non_finite(staged))
            staged.clear()
            if name is None:
                self.folder.rotate(position[:2])

    def _non_finite(self, staged: Packed) -> list[str]:
        """In a meter or a scaled gradient that is no harm, and some optimizers hold infinity."""
        state, found = self.state, []
        for key, tensor in staged.items():
            own = key.partition("/")[2] if key.startswith("rank") else key
            name = part_of(own)
            is_watched = name in state.modules or name in state.optimizers
            if is_watched and own not in self._never_finite and not staging.is_finite(tensor):
                found += [key] * (name in state.modules or bool(tensor.isnan().any()))
        return found

    def is_writing(self) -> bool:
        return (thread := self._thread) is not None and thread.is_alive()

    def wait(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def finish(self) -> None:
        """Collective. Afterwards the last save is on the disk."""
        self.wait()
        problem, self.problem = self.problem, ""
        self.rounds.raise_any(problem)
