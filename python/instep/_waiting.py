"""Waits that end at a deadline, for what can only be polled or cannot be interrupted."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

TICK_SECONDS = 0.05
_T = TypeVar("_T")


class Waiter(Protocol):
    """Keeps the deadline of a wait for other ranks, and names those at fault."""

    def still_waiting(self, since: float, /) -> None:
        """Raises once the wait is hopeless, or has reached the group's timeout."""

    def failed(self, what: str, /) -> object:
        """Raises. ``what`` is the error of the store or the backend."""


def poll(look: Callable[[], _T], seconds: float) -> _T:
    """The first true result of ``look``, or its last result once ``seconds`` have passed."""
    since = time.monotonic()
    while not (found := look()) and time.monotonic() - since < seconds:
        _pause(since)
    return found


def poll_watched(look: Callable[[], _T], waiter: Waiter, since: float) -> _T:
    """The first true result of ``look``, unless ``waiter`` raises before that."""
    while not (found := look()):
        _pause(since)
        waiter.still_waiting(since)
    return found


def _pause(since: float) -> None:
    """A short wait ends soon after its cause, and a long one costs next to nothing."""
    time.sleep(min((time.monotonic() - since) / 4, TICK_SECONDS))


def in_background(function: Callable[[], _T], name: str) -> concurrent.futures.Future[_T]:
    """On a thread that does not keep the process alive, as an executor's would."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def is_done_within(future: concurrent.futures.Future[_T], seconds: float | None) -> bool:
    return bool(concurrent.futures.wait([future], seconds).done)
