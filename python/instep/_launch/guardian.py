"""A process that ends a job's other processes once the launcher has gone, even by SIGKILL."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from instep import _C
from instep._launch import job
from instep._waiting import poll

_LAST_SECONDS = 1.0  # for what the ranks have left behind


@contextlib.contextmanager
def guarding(folder: str, grace_period: float) -> Iterator[Callable[[Iterable[int]], None]]:
    """Enter it before any thread starts. Tell what it yields the ids of the running ranks."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(writer)
            _guard(reader, folder, grace_period)
        finally:
            os._exit(0)
    os.close(reader)

    def tell(ranks: Iterable[int]) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(writer, f"{' '.join(map(str, ranks))}\n".encode())

    try:
        yield tell
    finally:
        os.close(writer)
        os.waitpid(pid, 0)


def _guard(reader: int, folder: str, grace_period: float) -> None:
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with open(reader) as pipe:
        ranks = list(map(int, ["", *pipe][-1].split()))
    _end(lambda: [pid for pid in ranks if _is_running(pid)], os.killpg, grace_period)
    _send(ranks, os.killpg, signal.SIGKILL)
    _end(lambda: _descendants(folder), os.kill, _LAST_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


def _end(find: Callable[[], list[int]], send: Callable[[int, int], None], seconds: float) -> None:
    if found := find():
        _send(found, send, signal.SIGTERM)
        _send(found, send, signal.SIGCONT)
        poll(lambda: not find(), seconds)
        _send(find(), send, signal.SIGKILL)


def _send(pids: Iterable[int], send: Callable[[int, int], None], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, number)


def _is_running(pid: int) -> bool:
    return bool(_C.process_start(pid))


def _descendants(folder: str) -> list[int]:
    """By a variable that they inherit, which also finds those in a session of their own."""
    mark, found = os.fsencode(f"{job.FOLDER}={folder}"), []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                found.append(int(path.name))
    return found
