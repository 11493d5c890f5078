"""The folder in which a job's processes tell the launcher what became of them.

Nothing here fails, since the folder may be gone or on another host. It imports nothing of instep,
so that a process which crashed before importing torch can run it too.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
import traceback
from pathlib import Path
from typing import Any, TypedDict

FOLDER = "_INSTEP_JOB"
_MOST_FRAMES = 4
_MOST_CHARACTERS = 2000


class Crash(TypedDict):
    frames: str
    text: str  # the exception's class and message
    time: float


class Diagnosis(TypedDict):
    message: str
    ranks: list[int]  # at fault
    time: float


class Record(TypedDict, total=False):
    """About one process. Times are seconds since the epoch."""

    host: str
    pid: int
    attempt: int  # torchrun's count of restarts
    rank: int | None
    # What it says of itself.
    started: int  # set once it has wrapped a model; tells it from a later process with its pid
    diagnosis: Diagnosis | None
    crash: Crash | None
    exited: float  # when Python began to end
    # What its launcher says.
    status: int | None  # negative for a signal; None if it outlived the grace period
    ended: float


def attempt_in(environment: Any = os.environ) -> int:
    return _number(environment.get("TORCHELASTIC_RESTART_COUNT")) or 0


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def about_self() -> Record:
    return {"pid": os.getpid(), "attempt": attempt_in(), "rank": _number(os.environ.get("RANK"))}


def describe_crash(error: BaseException) -> Crash:
    frames = traceback.format_list(traceback.extract_tb(error.__traceback__, -_MOST_FRAMES))
    text = "".join(traceback.format_exception_only(type(error), error)).rstrip()
    if len(text) > _MOST_CHARACTERS:  # a DataLoader's has the cause at its end
        text = f"{text[: _MOST_CHARACTERS // 2]}\n...\n{text[-_MOST_CHARACTERS // 2 :]}"
    return {"frames": "".join(frames), "text": text, "time": time.time()}


def write(record: Record) -> None:
    """Replaces what this process last wrote about that one."""
    host = socket.gethostname()
    with contextlib.suppress(KeyError, OSError):
        path = Path(os.environ[FOLDER], f"{host} {record['pid']} by {os.getpid()}.part")
        path.write_text(json.dumps({**record, "host": host}))
        path.replace(f"{path}.json")


def write_ending(pid: int, rank: int | None, attempt: int, status: int | None) -> None:
    """For a launcher, about one of its ranks."""
    write({"pid": pid, "rank": rank, "attempt": attempt, "status": status, "ended": time.time()})


def read(folder: str) -> list[Record]:
    """Those of the last attempt."""
    records: list[Record] = []
    for path in sorted(Path(folder).glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            records.append(json.loads(path.read_text()))
    last = max((record["attempt"] for record in records), default=0)
    return [record for record in records if record["attempt"] == last]


def remember(name: str, value: str) -> str:
    """The first value that any process has given ``name``, as far as can be known."""
    with contextlib.suppress(KeyError, OSError):
        path = Path(os.environ[FOLDER], name)
        with contextlib.suppress(FileExistsError):
            path.symlink_to(value)
        return os.readlink(path)
    return value


def claim(name: str, owner: str) -> bool:
    """Whether no other owner has claimed ``name`` before."""
    return remember(name, owner) == owner


def is_claimed(name: str, folder: str | None = None) -> bool:
    folder = folder or os.environ.get(FOLDER)
    return folder is not None and Path(folder, name).is_symlink()


def is_first_to(act: str) -> bool:
    """True for one call among all of the job's processes that share the folder."""
    return claim(act, os.urandom(8).hex())


if __name__ == "crashed":  # run by sitecustomize, which supplies the exception
    write({**about_self(), "crash": describe_crash(globals()["error"]), "exited": time.time()})
