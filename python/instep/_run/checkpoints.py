"""A run's folder. Each checkpoint is written under another name, and never changed once renamed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from instep import _C
from instep._binary.lock import try_lock
from instep._run.packing import Packed

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)(\.part-\w+)?")
_LOCK_TICK_SECONDS = 0.02


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        """Finds out now, and not at the first save, whether the folder can be written."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise _C.Error(f"checkpoints cannot be saved in {self.folder}: {error}") from error

    def _list(self, is_whole: bool) -> dict[Path, tuple[int, int]]:
        matches = ((path, _NAME.fullmatch(path.name)) for path in self.folder.iterdir())
        return {p: (int(m[1]), int(m[2])) for p, m in matches if m and is_whole != bool(m[3])}

    def newest(self) -> Path | None:
        whole = self._list(is_whole=True)
        return max(whole, key=whole.__getitem__, default=None)

    def has(self, step: int, epoch: int) -> bool:
        """Also if there is a later one."""
        return any(found >= (step, epoch) for found in self._list(is_whole=True).values())

    def read(self, path: Path) -> Packed:
        with _explained(f"the checkpoint {path} cannot be read"):
            reader = dcp.FileSystemReader(path)  # type: ignore[attr-defined]
            entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
            packed = {
                key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
                for key, entry in entries.items()
            }
            dcp.load(packed, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        return packed

    def write(self, packed: Packed, step: int, epoch: int, patience: float) -> None:
        """Any number of ranks may call it at once. One of them writes, or the next if it dies."""
        name = f"step-{step}-epoch-{epoch}"
        problem = f"step {step} could not be saved in {self.folder}, whose last checkpoint is whole"
        with _explained(problem), self._locked(patience):
            if self.has(step, epoch):
                return
            self._remove_before((step, epoch + 1), is_whole=False)
            part = self.folder / f"{name}.part-{os.urandom(4).hex()}"
            try:
                # Copying ahead would use another stream, and gains little for one writer.
                writer = dcp.FileSystemWriter(part, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
                dcp.save(packed, storage_writer=writer, no_dist=True)  # type: ignore[attr-defined]
                _sync(part)
                part.rename(self.folder / name)
            finally:
                shutil.rmtree(part, ignore_errors=True)
            _sync(self.folder)
            self._remove_before((step, epoch), is_whole=True)

    def _remove_before(self, limit: tuple[int, int], is_whole: bool) -> None:
        for path, found in self._list(is_whole).items():
            if found < limit:
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self, patience: float) -> Iterator[None]:
        """It only spares the disk, so a writer goes on without it if it must."""
        deadline = time.monotonic() + patience
        with open(self.folder / ".lock", "a") as file:
            with contextlib.suppress(OSError):  # the file system has no locks
                while not try_lock(file.fileno()) and time.monotonic() < deadline:
                    time.sleep(_LOCK_TICK_SECONDS)
            yield


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        ((cause, _),) = error.failures.values()
        if not isinstance(cause, Exception):
            raise cause from None
        raise _C.Error(f"{problem}: {_first_cause(cause)}") from cause
    except Exception as error:
        raise _C.Error(f"{problem}: {_first_cause(error)}") from error


def _first_cause(error: BaseException) -> str:
    """torch.save reports a full disk as an unexpected position in its file."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return f"{type(cause or error).__name__}: {cause or error}"
