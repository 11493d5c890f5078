"""Checks that there are file descriptors to connect with, since Gloo aborts when it runs out."""

from __future__ import annotations

import os
import resource
from collections.abc import Sequence

from instep import _C
from instep._logger import Logger, raise_logged

# For listening, polling, the store, and the files that the set-up reads.
_BESIDES_PEERS = 8


def shortage(connections: int) -> str:
    """Nothing if this process can make that many more."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], connections + _BESIDES_PEERS
    try:
        free = limit - sum(int(name) < limit for name in os.listdir("/proc/self/fd")) + 1
    except FileNotFoundError:
        return ""
    except OSError:
        free = 0
    return f"needs {needed}, and has {free} left of {limit}" if free < needed else ""


def refuse_if_short(shortages: Sequence[str], log: Logger) -> None:
    """``shortages`` are by rank."""
    if ranks := [rank for rank, text in enumerate(shortages) if text]:
        error = _C.Error(
            "too many open files: there are not enough file descriptors to connect the ranks.\n"
            f"{_C.format_by_rank(shortages, '  ')}"
            "Raise the limit with `ulimit -n`, or destroy the process groups and drop the wrappers "
            "that are\nno longer needed."
        )
        raise_logged(log, error, "descriptors", ranks=ranks)
