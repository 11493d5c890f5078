"""The saves that a rank of a ``Run`` makes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from instep import _C
from instep._checkpoints import staging
from instep._checkpoints.folder import explained
from instep._data.cursor import Position
from instep._recovery import progress
from instep._recovery.rescue_thread import UPDATING, BaseRescuer
from instep._recovery.saving import Saver
from instep._state.checksums import Checksums
from instep._state.marks import ChangedError, TooLargeError
from instep._state.snapshot import Snapshot
from instep._state.state import STREAM


class Whole(NamedTuple):
    """The state at a position, and what its checkpoint would say besides."""

    snapshot: Snapshot
    position: Position
    about: dict[str, Any]


class Rescuer(BaseRescuer):
    """Keeps the last whole state. One rank's stands for all only while theirs are equal."""

    def __init__(self, saver: Saver) -> None:
        super().__init__()
        self._state = state = saver.state
        self._saver = saver
        self._rounds = saver.rounds
        self.devices = [
            d for d in {p.device for p in state.named_params().values()} if d.type != "cpu"
        ]
        if state.sharded:
            self.obstacle = "each rank has its own shard of the optimizer's state"
        elif STREAM in state.parts:
            self.obstacle = "each rank has its own position in its stream"
        self._is_too_large = False
        self._has_compared = False
        self._steps = 0
        self._checksums = Checksums()
        self._sums: dict[str, int] = {}  # of the newest snapshot, by part
        self._changing: set[str] = set()  # the parts that training has changed so far
        self._has_new_change = False
        self._last_reason = UPDATING
        self._wholes: tuple[Whole, ...] = ()  # newest first

    # For the thread that trains.

    def take(self, pending: Sequence[torch.Tensor], is_thorough: bool) -> Snapshot | None:
        """``is_thorough`` where the script's own code may run for long."""
        if self.obstacle or (self._is_too_large and not is_thorough):
            return None
        self._steps += 1
        # Only a thorough one reads what the wrappers and optimizers should be keeping equal.
        compares = self._steps & (self._steps - 1) == 0 and not self._is_too_large
        try:
            snapshot = Snapshot(self._state, pending, is_thorough or compares)
            before, self._sums = self._sums, snapshot.checksums(self._checksums)
        except TooLargeError:
            self._is_too_large = True
            return None
        except Exception as error:
            self.obstacle = f"the state cannot be copied ({type(error).__name__}: {error})"
            return None
        changed = {name for name, was in before.items() if self._sums.get(name) != was}
        self._has_new_change = not changed <= self._changing
        self._changing |= changed
        return snapshot

    @property
    def digest(self) -> int:
        """Of the newest snapshot. It is never 0, and equal on ranks whose states are."""
        return hash(tuple(self._sums.values())) & 0xFFFFFFFF | 1

    def offer(self, whole: Whole) -> None:
        """Before the round, in which a loss usually shows.

        So far the ranks' states were equal. That says nothing of a part that has just changed for
        the first time, such as a queue after a warm-up.
        """
        if self._has_compared and not self._has_new_change:
            self._keep(whole)

    def confirm(self, whole: Whole | None, differs: bool) -> None:
        """Collective. After the round, in which ``differs`` was found."""
        if not differs and whole is not None and (mine := whole.snapshot.digests) is not None:
            digests, roots_alone = self._rounds.gather(mine), self._state.keys_of_rank_0()
            apart = {key for theirs in digests for key, _ in theirs.items() ^ digests[0].items()}
            differs = not apart <= roots_alone
            self._has_compared |= whole.position.seen > 0
            if mine != digests[0]:  # this rank does not know rank 0's buffers
                self.forget()
                whole = None
        if differs:
            self.obstacle = self.obstacle or "the ranks' states differ"
            self.forget()
        elif whole is not None and not (self._wholes and self._wholes[0] is whole):
            self._keep(whole)

    def _keep(self, whole: Whole) -> None:
        # Accumulated gradients do not outlast the next backward. The state before them does.
        older = self._wholes[-1:] if whole.snapshot.has_gradients else ()
        self._wholes, self._last_reason = (whole, *older), UPDATING

    def before_backward(self) -> None:
        for whole in self._wholes:
            whole.snapshot.before_backward()

    def forget(self) -> None:
        with self._lock:
            self._wholes = ()

    @property
    def can_rescue(self) -> bool:
        return bool(self._wholes)

    def still_holds(self) -> bool:
        """Whether the newest state is still to be had."""
        wholes = self._wholes
        return bool(wholes) and wholes[0].snapshot.holds()

    # For any thread.

    def beat(self) -> None:
        self._saver.folder.beat()

    def is_writing(self) -> bool:
        return self._saver.is_writing()

    def close(self) -> None:
        self._saver.close()

    def rescue(self) -> int:
        self._saver.wait()
        reason = self.obstacle or self._last_reason
        if self._is_too_large and not self.obstacle:
            reason = "an object in stateful is too large to copy in every step"
        with self._lock:
            for whole in self._wholes:
                try:
                    self._save(whole)
                    return whole.position.step
                except ChangedError as error:
                    reason = f"{error} had changed since the last whole step"
            self._last_reason = reason
        raise _C.Error(f"nothing more was saved, since {reason}.")

    def _save(self, whole: Whole) -> None:
        folder, key = self._saver.folder, whole.position[:2]
        if folder.has(key):
            return
        self.free_devices()
        whole.snapshot.check()
        problem = f"step {whole.position.step} could not be saved in {folder.path}"
        with explained(problem, ChangedError), folder.claimed(key, progress.grace_seconds()):
            if not folder.has(key):
                staged = staging.stage(whole.snapshot.pack())
                whole.snapshot.check()
                self._saver.write(staged, whole.position, None, whole.about)
