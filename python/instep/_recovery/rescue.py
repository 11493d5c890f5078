"""Saves that a rank makes alone, when the others are lost, hung or out of time."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from instep import _C, _logger
from instep._checkpoints import claims, staging
from instep._checkpoints.folder import explained
from instep._comm import groups
from instep._data.cursor import Position
from instep._logger import Event, Logger, record
from instep._recovery import progress
from instep._recovery.progress import Phase, Request
from instep._recovery.rounds import Rounds
from instep._recovery.saving import Saver
from instep._recovery.signals import Signals, exit_status
from instep._state.marks import ChangedError, TooLargeError
from instep._state.snapshot import Snapshot
from instep._state.state import STREAM, TrainingState

_TICK_SECONDS = 0.05
_UPDATING = "the step's update had begun"
_LOSSES = ("lost", "left", "timeout")


class Whole(NamedTuple):
    """The state at a position, and what its checkpoint would say besides."""

    snapshot: Snapshot
    position: Position
    about: dict[str, Any]


class Rescuer:
    """Keeps the last whole state. One rank's stands for all only while theirs are equal."""

    def __init__(self, state: TrainingState, saver: Saver, rounds: Rounds, log: Logger) -> None:
        self._state = state
        self._saver = saver
        self._rounds = rounds
        self._log = log
        self.devices = [
            d for d in {p.device for p in state.named_params().values()} if d.type != "cpu"
        ]
        self.loss = ""  # what this rank was told of one
        self.has_aborted = False  # after which nothing that a device computes counts
        self.obstacle = ""  # to any rescue
        if state.sharded:
            self.obstacle = "each rank has its own shard of the optimizer's state"
        elif STREAM in state.parts:
            self.obstacle = "each rank has its own position in its stream"
        self._is_too_large = False
        self._has_compared = False
        self._steps = 0
        self._last_reason = _UPDATING
        self._lock = threading.RLock()  # held while the state is copied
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
            return Snapshot(self._state, pending, True) if is_thorough or compares else snapshot
        except TooLargeError:
            self._is_too_large = True
            return None
        except Exception as error:
            self.obstacle = f"the state cannot be copied ({type(error).__name__}: {error})"
            return None

    def offer(self, whole: Whole) -> None:
        """Before the round, in which a loss usually shows. So far the ranks' states were equal."""
        if self._has_compared:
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
        self._wholes, self._last_reason = (whole, *older), _UPDATING

    def before_backward(self) -> None:
        for whole in self._wholes:
            whole.snapshot.before_backward()

    def forget(self) -> None:
        """Before an update. It waits for a copy that another thread is making."""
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

    def free_devices(self) -> None:
        """A collective that waits for a lost rank would hold up every copy from the device."""
        with self._lock:
            self.has_aborted |= bool(self.devices)
            for group in list(groups.all_groups()):
                for device in self.devices:
                    groups.abort_on(group, device)

    def rescue(self) -> Position:
        """Raises ``instep.Error`` with the reason if there is nothing whole to save."""
        self._saver.wait()
        reason = self.obstacle or self._last_reason
        if self._is_too_large and not self.obstacle:
            reason = "an object in stateful is too large to copy in every step"
        with self._lock:
            for whole in self._wholes:
                try:
                    self._save(whole)
                    return whole.position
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


class Watchdog:
    """A thread that rescues while the one that trains is evaluating, or waits for a hung rank."""

    def __init__(self, rescuer: Rescuer, saver: Saver, signals: Signals, log: Logger) -> None:
        self._rescuer = rescuer
        self._saver = saver
        self._signals = signals
        self._log = log
        self._is_over = False
        self._lock = threading.Lock()
        self.is_stopping = False  # set once the ranks have agreed to, and need no rescue
        self.rescued: Position | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="instep rescue", daemon=True)
        thread.start()
        _logger.listeners.append(self._listen)
        try:
            yield
        finally:
            _logger.listeners.remove(self._listen)
            self._is_over = True
            self._signals.wake()
            thread.join()

    def _listen(self, _: Logger, event: Event) -> None:
        if event.kind == "error" and event.data.get("cause") in _LOSSES:
            self._rescuer.loss = event.message
            self._signals.wake()

    def _watch(self) -> None:
        grace, last_beat = progress.grace_seconds(), 0.0
        signalled: float | None = None
        while not self._is_over:
            self._signals.wait(_TICK_SECONDS)
            now = time.monotonic()
            if now - last_beat > claims.BEAT_SECONDS:
                last_beat = now
                self._saver.folder.beat()
            if signalled is None and self._signals.received:
                signalled = now
            if self._is_over or self.is_stopping:
                continue
            waited = 0.0 if signalled is None else now - signalled
            has_failed = self._rescuer.loss or progress.own().request == Request.SAVE
            if self.rescued is None and (has_failed or waited > grace / 3):
                if self._rescuer.can_rescue:
                    self.rescue(is_last_try=False)
                elif self._saver.is_writing():
                    progress.own().phase = Phase.SAVING
                else:  # unless the step under way ends, and gives a whole state
                    progress.own().phase = Phase.IDLE if self._rescuer.obstacle else Phase.TRAINING
            elif self.rescued is not None and waited > grace * 2 / 3:
                self._exit()

    def rescue(self, is_last_try: bool) -> None:
        with self._lock:
            self._rescue(is_last_try)

    def _rescue(self, is_last_try: bool) -> None:
        own = progress.own()
        own.phase = Phase.SAVING
        try:
            position = self._rescuer.rescue()
        except _C.Error as error:
            own.phase = Phase.IDLE if is_last_try else Phase.TRAINING
            if not is_last_try:
                self._rescuer.forget()
            elif self.rescued is None:
                message = f"{error} The job will resume from its last checkpoint."
                record(self._log, "warning", message, {"cause": "saved", "step": None})
            return
        if position != self.rescued:
            message = (
                f"saved step {position.step}. When the job starts again, it resumes from there."
            )
            record(self._log, "warning", message, {"cause": "saved", "step": position.step})
        self.rescued, own.phase = position, Phase.SAVED

    def _exit(self) -> None:
        """Before the launcher's SIGKILL, which would hide that the work is safe."""
        self.rescue(is_last_try=True)
        assert self.rescued is not None
        announce_stop(self._log, self.rescued.step, self._signals.received, ", and saved")
        self._saver.close()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(exit_status(self._signals.received))


def announce_stop(log: Logger, step: int, number: int, outcome: str) -> None:
    message = f"stopped after step {step} on {signal.Signals(number).name}{outcome}."
    record(log, "warning", message, {"cause": "sigterm", "step": step})
