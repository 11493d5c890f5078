"""Turns SIGTERM into a request to stop, in a rank and in its loader's workers."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

EXIT_STATUS = 128 + signal.SIGTERM


@contextlib.contextmanager
def caught(loader: DataLoader[Any], note: Callable[[], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda *_: note())
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        stack.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
        loader.worker_init_fn = _WorkerStart(loader.worker_init_fn)
        yield


class _WorkerStart:
    """Launchers signal a rank's workers too, and a worker's death would raise before the save."""

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=[os.getppid()], daemon=True).start()
        if self._users is not None:
            self._users(worker)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
