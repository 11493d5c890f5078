"""Files that say who is using a folder. They need no locks, which many file systems lack."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from instep import _C
from instep._waiting import poll

BEAT_SECONDS = 2.0
_SILENT_SECONDS = 5 * BEAT_SECONDS  # after which a holder on another host counts as dead


def _machine() -> str:
    """Equal for processes that can see each other's ids."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def make(path: Path, job: str = "") -> bool:
    """False if it exists."""
    pid = os.getpid()
    holder = {"machine": _machine(), "pid": pid, "start": _C.process_start(pid), "job": job}
    try:
        with open(path, "x") as file:
            file.write(json.dumps(holder))
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def turn(path: Path, is_done: Callable[[], bool], patience: float) -> Iterator[None]:
    """Lets survivors save one at a time. That only spares memory and disk, so it may give up."""
    is_held = False

    def may_go_on() -> bool:
        nonlocal is_held
        if is_done() or (is_held := make(path)):
            return True
        if is_alive(holder_of(path)) is False:
            path.unlink(missing_ok=True)
        return False

    poll(may_go_on, patience)
    try:
        yield
    finally:
        if is_held:
            path.unlink(missing_ok=True)


def holder_of(path: Path) -> dict[str, Any]:
    """Empty if it is gone, or not yet written."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def name_of(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid')} on {holder.get('machine', '?').split()[0]}"


def is_alive(holder: dict[str, Any]) -> bool | None:
    """None if it is on another host."""
    if holder.get("machine") != _machine():
        return None
    return bool(_C.process_start(holder["pid"]) == holder["start"])


def beat(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def is_beating(path: Path, now: float) -> bool:
    """``now`` is by the file system's clock. It may wait for the next beat."""
    with contextlib.suppress(FileNotFoundError):
        last = _last_beat(path)
        return poll(lambda: _last_beat(path) != last, _SILENT_SECONDS - max(0, now - last))
    return False


def _last_beat(path: Path) -> float:
    with open(path, "rb") as file:  # opening it makes NFS ask the server
        return os.fstat(file.fileno()).st_mtime
