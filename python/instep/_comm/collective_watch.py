"""Warns when the training thread has long been blocked in one of torch's own collectives.

One thread looks at that thread's innermost frame about once a second, so a collective pays nothing
and stays on the user's backend. Only after a long wait does it ask the other ranks. If that shows a
deadlock with a wrapper's buckets, it aborts them, so that the thread comes to raise the error.
"""

from __future__ import annotations

import atexit
import dataclasses
import dis
import functools
import os
import sys
import threading
import time
import weakref
from types import CodeType, FrameType

import torch.distributed as dist

from instep import _C
from instep._comm import groups, stack_sampler
from instep._comm.monitor import GroupMonitor
from instep._logger import Logger, record
from instep._waiting import poll

_LONGEST_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_WAITS = frozenset({"wait", "wait_all", "wait_tensor"})


@dataclasses.dataclass(frozen=True)
class _Watched:
    size: int
    patience: float
    has_accelerator: bool
    log: weakref.ref[Logger]
    group: weakref.ref[dist.ProcessGroup]

    @property
    def tick(self) -> float:
        return min(self.patience / 4, _LONGEST_TICK_SECONDS)


@dataclasses.dataclass
class _Standstill:
    place: object
    since: float = dataclasses.field(default_factory=time.monotonic)
    is_explained: bool = False


class _Watch:
    """Its thread runs for as long as a group that has had a wrapper exists."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the next two
        self._by_monitor: weakref.WeakKeyDictionary[GroupMonitor, _Watched] = (
            weakref.WeakKeyDictionary()
        )
        self._thread: threading.Thread | None = None
        self._is_stopping = threading.Event()
        self._standstill: _Standstill | None = None

    def add(self, monitor: GroupMonitor, watched: _Watched) -> None:
        with self._lock:
            self._by_monitor[monitor] = watched
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, args=[watched.tick], name="instep-look", daemon=True
                )
                self._thread.start()

    def stop(self) -> None:
        self._is_stopping.set()
        if (thread := self._thread) is not None:
            thread.join()

    def _run(self, tick: float | None) -> None:
        while tick is not None and not self._is_stopping.wait(tick):
            tick = self._look()

    def _look(self) -> float | None:
        """Returns the time until the next look, or None if there is nothing left to watch."""
        with self._lock:
            by_monitor = dict(self._by_monitor)
            if not by_monitor:
                self._thread = self._standstill = None
                return None
        monitor, watched = max(by_monitor.items(), key=lambda item: item[1].size)
        peers = monitor.peer_monitor
        place = _place_of_wait(peers.training_thread(), watched.has_accelerator)
        if place is None or any(other.peer_monitor.has_own_explanation() for other in by_monitor):
            self._standstill = None
            if place is not None and watched.has_accelerator and peers.has_crossed_buckets():
                self._abort(monitor, watched)
        elif self._standstill is None or self._standstill.place != place:
            self._standstill = _Standstill(place)
        elif not self._standstill.is_explained:
            waited = time.monotonic() - self._standstill.since
            if waited >= watched.patience:
                self._standstill.is_explained = True
                self._explain(peers, watched, place, waited)
        return watched.tick

    def _explain(
        self, peers: _C.PeerMonitor, watched: _Watched, place: object, waited: float
    ) -> None:
        asked = time.monotonic()
        peers.ask()
        poll(lambda: self._is_stopping.is_set() or peers.have_answered(asked), _ANSWER_SECONDS)
        found, kind, cause = peers.explain_collective(asked, waited), "warning", "collective"
        if place != _place_of_wait(peers.training_thread(), watched.has_accelerator):
            return
        if watched.has_accelerator and (crossed := peers.announce_crossed_buckets(asked)):
            found, kind, cause = crossed, "error", "order"
        if found:
            data = {"cause": cause, "ranks": found[1], "waited": waited}
            record(watched.log() or Logger(), kind, found[0].decode(errors="replace"), data)

    def _abort(self, monitor: GroupMonitor, watched: _Watched) -> None:
        with self._lock:
            self._by_monitor.pop(monitor, None)
        if (group := watched.group()) is not None:
            for device in group._device_types:
                if device.type != "cpu":
                    groups.abort_on(group, device)


def _place_of_wait(thread: int, has_accelerator: bool) -> object:
    """None unless the thread may be waiting for a collective. Equal as long as it has not moved."""
    try:
        issued = stack_sampler.count_issued()  # first, since the thread may run on meanwhile
        frames = stack_sampler.frames_working_for(thread)
        call, group = stack_sampler.collective_at(frames[-1]) if frames else ("", "")
    except (RuntimeError, KeyError):  # another thread is making or destroying a group
        return None
    if not frames or not (call or _may_wait_at(frames[-1], has_accelerator)):
        return None
    frame = frames[-1]
    # A frame's address is used again by the next call. Holding the frame prevents that, but keeps
    # its tensors alive, so it is done only where the backend does not count its calls.
    return frame if call and group not in issued else id(frame), frame.f_lasti, issued


def _may_wait_at(frame: FrameType, has_accelerator: bool) -> bool:
    """On an accelerator a collective returns at once, and any later line may wait for it."""
    module = str(frame.f_globals.get("__name__")).partition(".")[0]
    if module in sys.stdlib_module_names or module == "instep":
        return False
    names = _names_on_line(frame.f_code, frame.f_lineno)
    return "sleep" not in names if has_accelerator else not _WAITS.isdisjoint(names)


@functools.lru_cache(maxsize=256)
def _names_on_line(code: CodeType, line: int) -> frozenset[str]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    return frozenset(
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname and any(instruction.offset in span for span in spans)
    )


_watch = _Watch()


def _start_afresh() -> None:
    global _watch
    _watch = _Watch()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _watch.stop())  # the thread calls the core, so it must not outlive Python


def watch_collectives(
    group: dist.ProcessGroup,
    monitor: GroupMonitor,
    patience: float,
    has_accelerator: bool,
    log: Logger,
) -> None:
    """From now on, and until ``group`` is gone."""
    if group.size() > 1:
        references = weakref.ref(log), weakref.ref(group)
        _watch.add(monitor, _Watched(group.size(), patience, has_accelerator, *references))
