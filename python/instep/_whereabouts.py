"""Tells another rank what this one's training thread is doing. Runs on the watcher's thread."""

from __future__ import annotations

import sys
import traceback
import weakref
from types import FrameType

import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep import _groups

_MOST_FRAMES = 12
_MOST_STACK_BYTES = 3000
_MOST_GROUPS = 48
# Calls that do not return before every rank of their group has made them.
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


class Locator:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._was_registered = group in _groups.all_groups()

    def locate(self, thread: int) -> tuple[bool, bytes, str, str, dict[str, int]]:
        """The fields of the core's ``Whereabouts``."""
        groups = list(_groups.all_groups())
        is_destroyed = self._was_registered and self._group() not in groups
        issued = {}
        for group in groups[:_MOST_GROUPS]:
            if backends := _groups.counting_backends(group):
                issued[str(group.group_name)] = sum(
                    b._get_sequence_number_for_group() for b in backends
                )
        frame = sys._current_frames().get(thread)
        if frame is None:
            return is_destroyed, b"", "", "", issued
        stack = "".join(traceback.format_stack(frame, limit=_MOST_FRAMES))
        cut = stack.encode(errors="replace")[-_MOST_STACK_BYTES:]
        return is_destroyed, cut, *_collective_at(frame), issued


def _collective_at(frame: FrameType) -> tuple[str, str]:
    """The name and group of the collective that the innermost frame is in, or empty strings."""
    name = frame.f_code.co_name
    if frame.f_globals is not vars(distributed_c10d) or not name.startswith(_COLLECTIVES):
        return "", ""
    group = frame.f_locals.get("group") or dist.group.WORLD
    return (name, str(group.group_name)) if isinstance(group, dist.ProcessGroup) else ("", "")
