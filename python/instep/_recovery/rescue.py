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
from instep._recovery.rounds import Rounds
from instep._recovery.saving import Saver
from instep._state.marks import ChangedError, TooLargeError
from instep._state.snapshot import Snapshot
from instep._state.state import STREAM, TrainingState
from instep._tensors import is_plain, local


class Whole(NamedTuple):
    """The state at a position, and what its checkpoint would say besides."""

    snapshot: Snapshot
    position: Position
    about: dict[str, Any]


class _FirstWrites:
    """A tensor that training leaves alone for a while, such as a queue, may then differ."""

    def __init__(self) -> None:
        self.count = 0
        self._unwritten: dict[tuple[str, int], tuple[torch.Tensor, int]] = {}
        self._known: dict[str, int] = {}  # how many tensors of each part

    def find(self, snapshot: Snapshot) -> bool:
        """Whether any is new, or has had its first write, since the last call."""
        unread, before = snapshot.unread(), self.count
        for (name, index), (was, version) in list(self._unwritten.items()):
            now = local(unread[name][index]) if index < len(unread.get(name, ())) else was
            if not is_plain(now) or (now.data_ptr(), now._version) != (was.data_ptr(), version):
                del self._unwritten[name, index]
                self.count += 1
        for name, tensors in unread.items():
            for index in range(self._known.get(name, 0), len(tensors)):
                self._known[name], self.count = index + 1, self.count + 1
                if is_plain(tensor := local(tensors[index])) and not tensor.is_inference():
                    self._unwritten[name, index] = tensor, tensor._version
        return self.count != before


class Rescuer(BaseRescuer):
    """Keeps the last whole state. One rank's stands for all only while theirs are equal."""

    def __init__(self, state: TrainingState, saver: Saver, rounds: Rounds) -> None:
        super().__init__()
        self._state = state
        self._saver = saver
        self._rounds = rounds
        self.devices = [
            d for d in {p.device for p in state.named_params().values()} if d.type != "cpu"
        ]
        if state.sharded:
            self.obstacle = "each rank has its own shard of the optimizer's state"
        elif STREAM in state.parts:
            self.obstacle = "each rank has its own position in its stream"
        self._is_too_large = False
        self._has_compared = False
        self._may_differ = False  # the newest snapshot, after a first write
        self._steps = 0
        self._first_writes = _FirstWrites()
        self._last_reason = UPDATING
        self._wholes: tuple[Whole, ...] = ()  # newest first

    # For the thread that trains.

    def take(self, pending: Sequence[torch.Tensor], is_thorough: bool) -> Snapshot | None:
        """``is_thorough`` where the script's own code may run for long."""
        if self.obstacle or (self._is_too_large and not is_thorough):
            return None
        self._steps += 1
        # Large tensors that differ between the ranks show only in a thorough one.
        compares = self._steps & (self._steps - 1) == 0 and not self._is_too_large
        try:
            snapshot = None if is_thorough else Snapshot(self._state, pending)
            self._may_differ = snapshot is not None and self._first_writes.find(snapshot)
            if is_thorough or compares or self._may_differ:
                snapshot = Snapshot(self._state, pending, True)
            assert snapshot is not None
            snapshot.digest ^= self._first_writes.count  # so that all ranks compare, or none
            return snapshot
        except TooLargeError:
            self._is_too_large = True
            return None
        except Exception as error:
            self.obstacle = f"the state cannot be copied ({type(error).__name__}: {error})"
            return None

    def offer(self, whole: Whole) -> None:
        """Before the round, in which a loss usually shows. So far the ranks' states were equal."""
        if self._has_compared and not self._may_differ:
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
