"""Turns the signals that end a job into a request to stop."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import Any

from instep._recovery import progress

_installed: dict[int, Any] = {}  # the handlers to put back


def _restore_in_child() -> None:
    """A forked process, such as a pool's, has no loop that would stop."""
    if _installed:
        signal.set_wakeup_fd(-1)
    while _installed:
        signal.signal(*_installed.popitem())


os.register_at_fork(after_in_child=_restore_in_child)


def _wanted() -> list[int]:
    """SIGTERM unless it is ignored, and the others unless the script has a use for them."""
    found: list[int] = [signal.SIGTERM] * (signal.getsignal(signal.SIGTERM) != signal.SIG_IGN)
    found += [signal.SIGINT] * (signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    others = (signal.SIGUSR1, signal.SIGHUP)
    return found + [number for number in others if signal.getsignal(number) == signal.SIG_DFL]


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the first signal's number
        self._caught: list[int] = []

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._reader, self._writer = os.pipe()
            stack.callback(os.close, self._reader)
            stack.callback(os.close, self._writer)
            if threading.current_thread() is threading.main_thread():
                # Python runs no handler while the main thread waits in a collective.
                os.set_blocking(self._writer, False)
                if (theirs := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) == -1:
                    stack.callback(signal.set_wakeup_fd, -1)
                else:
                    signal.set_wakeup_fd(theirs)
                self._caught = _wanted()
                for number in self._caught:
                    before = signal.signal(number, self._handle) or signal.SIG_DFL
                    stack.callback(signal.signal, number, before)
                    if _installed.setdefault(number, before) is before:
                        stack.callback(_installed.pop, number, None)
            yield

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:  # a second Ctrl-C interrupts
            signal.signal(number, signal.default_int_handler)
        self._note(number)

    def _note(self, number: int) -> None:
        if not self.received:
            self.received = progress.own().signal = number

    def wake(self) -> None:
        """Ends a ``wait``."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def wait(self, seconds: float) -> None:
        """For another thread than the main one."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if poll.poll(seconds * 1000):
            for number in os.read(self._reader, 256):
                if number in self._caught:
                    self._note(number)


def exit_status(number: int) -> int:
    """Of a clean stop. Only Ctrl-C differs from SIGTERM, since it asks for no new start."""
    return 128 + (signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
