"""Decides when a rank saves alone: the others are lost, hung or out of time."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import torch

from instep import _C, _logger
from instep._checkpoints import claims
from instep._comm import groups
from instep._comm.peers import Peers
from instep._logger import Event, Logger, record
from instep._recovery import progress
from instep._recovery.progress import Phase, Request
from instep._recovery.signals import Signals, exit_status
from instep._waiting import TICK_SECONDS

UPDATING = "the step's update had begun"
_LOSSES = ("lost", "left", "timeout")


class BaseRescuer(abc.ABC):
    """Keeps the last whole state of a ``Run``, or of a framework's loop."""

    advice = "When the job starts again, it resumes from there."

    def __init__(self) -> None:
        self.devices: list[torch.device] = []  # the accelerators that hold it
        self.loss = ""  # what this rank was told of one
        self.has_aborted = False  # after which nothing that a device computes counts
        self.obstacle = ""  # to any rescue
        self._lock = threading.RLock()  # held while the state is copied

    @property
    @abc.abstractmethod
    def can_rescue(self) -> bool: ...

    @abc.abstractmethod
    def rescue(self) -> int:
        """Returns the saved step. Raises ``instep.Error`` with the reason if nothing is whole."""

    @abc.abstractmethod
    def forget(self) -> None:
        """Before an update. It waits for a copy that another thread is making."""

    def beat(self) -> None:  # noqa: B027
        """Shows other hosts that this process still owns its folder."""

    def is_writing(self) -> bool:
        """Whether a periodic save is under way."""
        return False

    def close(self) -> None:  # noqa: B027
        """Before the process ends at once."""

    def free_devices(self) -> None:
        """A collective that waits for a lost rank would hold up every copy from the device."""
        with self._lock:
            self.has_aborted |= bool(self.devices)
            for group in list(groups.all_groups()):
                for device in self.devices:
                    groups.abort_on(group, device)

    def await_devices(self, peers: Peers) -> None:
        for device in self.devices:
            peers.await_device(device)
        self.require_unaborted()

    def require_unaborted(self) -> None:
        if self.has_aborted:
            ending = "the job is ending, and its collectives have been aborted."
            raise _C.PeerLostError(self.loss or ending)


class RescueThread:
    """A thread that rescues while the one that trains is evaluating, or waits for a hung rank."""

    def __init__(self, rescuer: BaseRescuer, signals: Signals, log: Logger) -> None:
        self._rescuer = rescuer
        self._signals = signals
        self._log = log
        self._is_over = False
        self._lock = threading.Lock()
        self.is_stopping = False  # set once the ranks have agreed to, and need no rescue
        self.rescued: int | None = None  # the step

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
            self._signals.wait(TICK_SECONDS)
            now = time.monotonic()
            if now - last_beat > claims.BEAT_SECONDS:
                last_beat = now
                self._rescuer.beat()
            if signalled is None and self._signals.received:
                signalled = now
            if self._is_over or self.is_stopping:
                continue
            waited = 0.0 if signalled is None else now - signalled
            has_failed = self._rescuer.loss or progress.own().request == Request.SAVE
            if self.rescued is None and (has_failed or waited > grace / 3):
                if self._rescuer.can_rescue:
                    self.rescue(is_last_try=False)
                elif self._rescuer.is_writing():
                    progress.own().phase = Phase.SAVING
                else:  # unless the step under way ends, and gives a whole state
                    progress.own().phase = Phase.IDLE if self._rescuer.obstacle else Phase.TRAINING
            elif self.rescued is not None and waited > grace * 2 / 3:
                self._exit()

    def after_failure(self, error: BaseException) -> None:
        """For the thread that trains. Saves what is whole."""
        if self.is_stopping and isinstance(error, (SystemExit, KeyboardInterrupt)):
            return
        if isinstance(error, _C.MismatchError):  # no rank's state stands for the others'
            progress.own().phase = Phase.IDLE
            return
        self.is_stopping = True
        self.rescue(is_last_try=True)
        number = self._signals.received
        if number and self.rescued is not None and isinstance(error, RuntimeError):
            announce_stop(self._log, self.rescued, number, ", and saved")
            raise SystemExit(exit_status(number)) from error

    def rescue(self, is_last_try: bool) -> None:
        with self._lock:
            self._rescue(is_last_try)

    def _rescue(self, is_last_try: bool) -> None:
        own = progress.own()
        own.phase = Phase.SAVING
        try:
            step = self._rescuer.rescue()
        except _C.Error as error:
            own.phase = Phase.IDLE if is_last_try else Phase.TRAINING
            if not is_last_try:
                self._rescuer.forget()
            elif self.rescued is None:
                message = f"{error} The job will resume from its last checkpoint."
                record(self._log, "warning", message, {"cause": "saved", "step": None})
            return
        if step != self.rescued:
            message = f"saved step {step}. {self._rescuer.advice}"
            record(self._log, "warning", message, {"cause": "saved", "step": step})
        self.rescued, own.phase = step, Phase.SAVED

    def _exit(self) -> None:
        """Before the launcher's SIGKILL, which would hide that the work is safe."""
        self.rescue(is_last_try=True)
        assert self.rescued is not None
        announce_stop(self._log, self.rescued, self._signals.received, ", and saved")
        self._rescuer.close()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(exit_status(self._signals.received))


def announce_stop(log: Logger, step: int, number: int, outcome: str) -> None:
    message = f"stopped after step {step} on {signal.Signals(number).name}{outcome}."
    record(log, "warning", message, {"cause": "sigterm", "step": step})
