"""Tells another rank what this one's training thread is doing. Runs on the monitor's thread."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from types import FrameType

import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep._comm import groups
from instep._logger import is_from_signal_handler

_MOST_FRAMES = 12
_MOST_STACK_BYTES = 3000
_MOST_GROUPS = 48
# Calls that do not return before every rank of their group has made them.
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


class StackSampler:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._was_registered = group in groups.all_groups()

    def sample(self, thread: int) -> tuple[bool, bytes, str, str, dict[str, int]]:
        """The fields of the core's ``StackInfo``."""
        try:
            return self._sample(thread)
        except Exception as error:  # another thread may be destroying the groups
            if is_from_signal_handler(error):
                raise
            return False, b"", "", "", {}

    def _sample(self, thread: int) -> tuple[bool, bytes, str, str, dict[str, int]]:
        known = list(groups.all_groups())
        is_destroyed = self._was_registered and self._group() not in known
        issued = {}
        for group in known[:_MOST_GROUPS]:
            if backends := groups.counting_backends(group):
                issued[str(group.group_name)] = sum(
                    b._get_sequence_number_for_group() for b in backends
                )
        frames = _frames_working_for(thread)
        if not frames:
            return is_destroyed, b"", "", "", issued
        lines = [line for frame in frames for line in traceback.format_stack(frame, _MOST_FRAMES)]
        stack = "".join(lines[-_MOST_FRAMES:])
        cut = stack.encode(errors="replace")[-_MOST_STACK_BYTES:]
        return is_destroyed, cut, *_collective_at(frames[-1]), issued


def _frames_working_for(thread: int) -> list[FrameType]:
    """The thread's innermost frame and, if it waits for backward, those of the device threads."""
    frames = sys._current_frames()
    if (own := frames.get(thread)) is None:
        return []
    if own.f_code.co_name != "_engine_run_backward":
        return [own]
    # A thread that Python did not start is unknown to it, or known as a dummy.
    known = {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
    known |= {thread, threading.get_ident()}
    return [own, *(frame for ident, frame in frames.items() if ident not in known)]


def _collective_at(frame: FrameType) -> tuple[str, str]:
    """The name and group of the collective that the innermost frame is in, or empty strings."""
    name = frame.f_code.co_name
    if frame.f_globals is not vars(distributed_c10d) or not name.startswith(_COLLECTIVES):
        return "", ""
    group = frame.f_locals.get("group") or dist.group.WORLD
    return (name, str(group.group_name)) if isinstance(group, dist.ProcessGroup) else ("", "")
