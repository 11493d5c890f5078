"""Lets one process build while the others wait. The kernel frees the lock of one that dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from instep._binary import BuildError
from instep._binary.progress import say

_POLL_SECONDS = 0.2


@contextlib.contextmanager
def locked(path: Path, spare: Path, pulse: Callable[[], object], patience: float) -> Iterator[None]:
    """Holds the lock at ``path``, or at ``spare`` if the first one's file system has no locks.

    Gives up on a holder once what ``pulse`` returns has stayed the same for ``patience`` seconds.
    """
    file = _open(path)
    try:
        try:
            try_lock(file)
        except OSError:
            file, lockless = _open(spare), file
            os.close(lockless)
        _wait_for(file, pulse, patience)
        try:
            os.ftruncate(file, 0)
            os.pwrite(file, f"process {os.getpid()} on {socket.gethostname()}".encode(), 0)
            yield
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
    finally:
        os.close(file)


def _open(path: Path) -> int:
    # The file is never removed: a waiter would be left with the lock of a file that nobody sees.
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for(file: int, pulse: Callable[[], object], patience: float) -> None:
    def holder() -> str:
        return os.pread(file, 200, 0).decode(errors="replace") or "another process"

    announced, last, since = False, pulse(), time.monotonic()
    while not try_lock(file):
        time.sleep(_POLL_SECONDS)
        if not announced:
            say(f"waiting for {holder()}, which is compiling instep for this torch.")
            announced = True
        if (now := pulse()) != last:
            last, since = now, time.monotonic()
        elif time.monotonic() - since > patience:
            raise BuildError(
                f"{holder()} began the build, but has made no progress for {patience:g} s.\n"
                "It may be suspended. Resume it or end it, and try again."
            )
