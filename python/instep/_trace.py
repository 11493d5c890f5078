"""Writes a rank's trace for INSTEP_TRACE. docs/logging.md defines the format.

The file is a JSON array of Chrome trace events, with one line for each step. Each line replaces the
closing bracket and brings a new one, in a single write, so a crash leaves a whole file.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import socket
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from instep._logger import Event, Logger, record

VERSION = 1
MOST_BYTES = 8 << 20
_CLOSING = b"]\n"
_PHASES = (
    ("between steps", "previous_end", "start"),
    ("forward", "start", "backward_start"),
    ("backward", "backward_start", "backward_end"),
    ("waiting", "backward_end", "agreed"),
    ("communication", "agreed", "end"),
)
_TIMES = ("compute_seconds", "communication_seconds", "waiting_seconds", "other_seconds")
_TOTALS = ("step", *_TIMES, "bytes", "unused")
_callbacks: weakref.WeakKeyDictionary[Logger, RemovableHandle] = weakref.WeakKeyDictionary()


def follow(log: Logger, folder: str, group: dist.ProcessGroup, wrapper: int) -> None:
    """Trace the events of ``log`` on a new track from now on, or on none if ``folder`` is empty.

    A trace that cannot be written is only a warning.
    """
    if (earlier := _callbacks.pop(log, None)) is not None:
        earlier.remove()
    if not folder:
        return
    try:
        file = _file_for(Path(folder).expanduser().absolute(), os.getpid())
    except (OSError, RuntimeError) as error:  # the latter for an unknown user's home folder
        message = f"INSTEP_TRACE is {folder!r}, where no trace can be written: {error}"
        record(log, "warning", message, {"cause": "trace"})
        return
    track = file.add_track(f"wrapper {wrapper + 1} of group {group.group_name}")
    _callbacks[log] = log.add_callback(functools.partial(file.record, track))


@functools.cache
def _file_for(folder: Path, pid: int) -> TraceFile:
    folder.mkdir(parents=True, exist_ok=True)
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return TraceFile(folder / f"rank-{rank}.json", rank, world)


class TraceFile:
    def __init__(self, path: Path, rank: int, world_size: int) -> None:
        self._path = path
        self._rank = rank
        self._lock = threading.RLock()
        self._tracks = 0
        self._descriptor: int | None = None
        self._size = 0
        host = socket.gethostname()
        about = {"version": VERSION, "rank": rank, "world_size": world_size, "host": host}
        self._head = b"[" + self._line([self._metadata("instep", 0, about)])[1:]
        self._head += self._line([self._metadata("process_name", 0, {"name": f"rank {rank}"})])
        self._rewrite(b"")

    def add_track(self, name: str) -> int:
        with self._lock:
            self._tracks += 1
            line = self._line([self._metadata("thread_name", self._tracks, {"name": name})])
            self._head += line
            self._append(line)
            return self._tracks

    def record(self, track: int, event: Event) -> None:
        if event.kind == "step":
            events = self._step(track, event.data)
        else:
            events = [
                self._instant(event.kind, track, time.monotonic(), {"message": event.message})
            ]
        with self._lock:
            self._append(self._line(events))

    def _step(self, track: int, data: dict[str, Any]) -> list[dict[str, Any]]:
        totals = {key: data[key] for key in _TOTALS}
        return [
            {**self._span("step", track, data["start"], data["end"]), "args": totals},
            *(self._span(name, track, data[first], data[last]) for name, first, last in _PHASES),
            *(
                self._instant("bucket", track, moment, {"number": number})
                for number, moment in enumerate(data["bucket_starts"])
            ),
        ]

    def _metadata(self, name: str, track: int, args: dict[str, Any]) -> dict[str, Any]:
        return {"name": name, "ph": "M", "pid": self._rank, "tid": track, "args": args}

    def _span(self, name: str, track: int, start: float, end: float) -> dict[str, Any]:
        first, last = int(start * 1e6), int(end * 1e6)
        place = {"pid": self._rank, "tid": track}
        return {"name": name, "ph": "X", **place, "ts": first, "dur": last - first}

    def _instant(self, name: str, track: int, moment: float, args: object) -> dict[str, Any]:
        place = {"pid": self._rank, "tid": track}
        return {"name": name, "ph": "i", **place, "ts": int(moment * 1e6), "args": args}

    @staticmethod
    def _line(events: list[dict[str, Any]]) -> bytes:
        return f",{json.dumps(events, separators=(',', ':'))[1:-1]}\n".encode()

    def _append(self, line: bytes) -> None:
        if self._descriptor is None:
            return
        try:
            if self._size + len(line) + len(_CLOSING) > MOST_BYTES:
                self._drop_older_half()
            os.pwrite(self._descriptor, line + _CLOSING, self._size)
            self._size += len(line)
        except OSError as error:
            os.close(self._descriptor)
            self._descriptor = None
            logging.getLogger("instep").warning("stopped writing %s: %s", self._path, error)

    def _drop_older_half(self) -> None:
        assert self._descriptor is not None
        newer = os.pread(self._descriptor, self._size - self._size // 2, self._size // 2)
        self._rewrite(newer.partition(b"\n")[2])

    def _rewrite(self, body: bytes) -> None:
        scratch = self._path.with_suffix(".tmp")
        scratch.write_bytes(self._head + body + _CLOSING)
        scratch.replace(self._path)
        old, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR)
        if old is not None:
            os.close(old)
        self._size = len(self._head) + len(body)
