"""Tells another rank what this one's training thread is doing. Runs on any thread."""

from __future__ import annotations

import concurrent.futures.thread
import sys
import threading
import traceback
import weakref
from types import FrameType

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep._comm import groups
from instep._logger import is_from_signal_handler

_MOST_FRAMES = 12
_MOST_STACK_BYTES = 3000
_MOST_GROUPS = 48
# What torch.distributed has that does not return before every rank of the group has called it.
_COLLECTIVES = (
    *("all_", "barrier", "broadcast", "gather", "monitored_barrier", "new_group"),
    *("reduce", "scatter"),
)
_Sample = tuple[bool, bytes, str, str, dict[str, tuple[int, int]], bool]


class StackSampler:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._was_registered = group in groups.all_groups()

    def sample(self, thread: int) -> _Sample:
        """The fields of the core's ``StackInfo``."""
        try:
            return self._sample(thread)
        except Exception as error:  # another thread may be destroying the groups
            if is_from_signal_handler(error):
                raise
            return False, b"", "", "", {}, False

    def _sample(self, thread: int) -> _Sample:
        is_destroyed = self._was_registered and self._group() not in groups.all_groups()
        frames = frames_working_for(thread)
        lines = [line for frame in frames for line in traceback.format_stack(frame, _MOST_FRAMES)]
        stack = "".join(lines[-_MOST_FRAMES:]).encode(errors="replace")[-_MOST_STACK_BYTES:]
        call, group = collective_at(frames[-1]) if frames else ("", "")
        return is_destroyed, stack, call, group, count_issued(), _has_other_threads(thread)


def count_issued() -> dict[str, tuple[int, int]]:
    """This rank's collectives so far, and those on the CPU, for each group that counts them."""
    found = {}
    for group in list(groups.all_groups())[:_MOST_GROUPS]:
        if counts := {
            b: b._get_sequence_number_for_group() for b in groups.counting_backends(group)
        }:
            on_cpu = counts.get(groups.backend_for(group, torch.device("cpu")), 0)
            found[str(group.group_name)] = sum(counts.values()), on_cpu
    return found


def _frames_of_other_threads() -> dict[int, FrameType]:
    """This thread's would make a cycle, and keep every frame's tensors until it is collected."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def frames_working_for(thread: int) -> list[FrameType]:
    """The thread's innermost frame and, if it waits for backward, those of the device threads.

    A thread that asks about itself gets none.
    """
    if thread == threading.get_ident():
        return []
    frames = _frames_of_other_threads()
    if (own := frames.get(thread) or frames.get(threading.main_thread().ident or 0)) is None:
        return []
    if own.f_code.co_name != "_engine_run_backward":
        return [own]
    # A thread that Python did not start is unknown to it, or known as a dummy.
    known = {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
    known.add(thread)
    return [own, *(frame for ident, frame in frames.items() if ident not in known)]


def collective_at(frame: FrameType) -> tuple[str, str]:
    """The name and group of the collective that the innermost frame is in, or empty strings."""
    found = None
    for caller, _ in traceback.walk_stack(frame):
        module = caller.f_globals.get("__name__")
        if module not in (distributed_c10d.__name__, "torch.distributed.c10d_logger"):
            break
        if caller.f_code.co_name.lstrip("_").startswith(_COLLECTIVES):
            found = caller  # the outermost is what the user called
    if found is None:
        return "", ""
    group = found.f_locals.get("group") or dist.group.WORLD
    name = found.f_code.co_name
    return (name, str(group.group_name)) if isinstance(group, dist.ProcessGroup) else ("", "")


def _has_other_threads(thread: int) -> bool:
    """Whether one is busy that Python would wait for at exit. Daemons are taken for helpers."""
    frames = _frames_of_other_threads()
    if thread not in frames and thread != threading.get_ident():
        return True
    others = (t.ident for t in threading.enumerate() if not t.daemon and t.ident != thread)
    return any(not _is_idle(frames[ident]) for ident in others if ident in frames)


def _is_idle(frame: FrameType) -> bool:
    """Whether it only waits for another thread to end, or to give it work."""
    if frame.f_code.co_name == "_worker" and frame.f_globals is vars(concurrent.futures.thread):
        return True
    waits = threading.Thread.join.__code__, concurrent.futures.Future.result.__code__
    return any(caller.f_code in waits for caller, _ in traceback.walk_stack(frame))
