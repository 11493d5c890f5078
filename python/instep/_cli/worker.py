"""What ``instep run`` does inside each process of a job, and how it hears of their wrappers."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
from pathlib import Path

from instep._ddp import registry
from instep._patch import patch

# Names a folder. A process has a file there unless it is known to have made no wrapper.
MARKS = "_INSTEP_RUN_MARKS"


def enter() -> None:
    patch()
    if folder := os.environ.get(MARKS):

        def settle() -> None:
            _mark(folder, registry.total > 0)

        _mark(folder, True)  # os._exit would leave no chance later
        atexit.register(settle)
        # multiprocessing's forks skip atexit.
        multiprocessing.util.register_after_fork(
            settle, lambda _: multiprocessing.util.Finalize(None, settle, exitpriority=0)
        )


def _mark(folder: str, may_have_wrapped: bool) -> None:
    path = Path(folder, str(os.getpid()))
    with contextlib.suppress(OSError):  # the launcher may be gone, or the file never made
        if may_have_wrapped:
            path.touch()
        else:
            path.unlink()
