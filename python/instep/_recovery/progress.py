"""What a rank and its launcher tell each other, through a small file that both map."""

from __future__ import annotations

import enum
import functools
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

# Set by the launcher.
FILE = "_INSTEP_PROGRESS"
JOB = "_INSTEP_JOB_ID"
RESUME = "_INSTEP_RESUME"
FIRST_RANKS = "_INSTEP_FIRST_RANKS"
PRIVATE_FOLDER = "_INSTEP_CHECKPOINTS"
GRACE_SECONDS = "_INSTEP_GRACE_PERIOD"
DEFAULT_GRACE_SECONDS = 30.0

_FIELDS = 9
_MOST_SAMPLES = 500


class Request(enum.IntEnum):
    NONE = 0
    STOP = 1  # at the step's end, to start again with other ranks
    SAVE = 2  # at once and alone, since the attempt has failed


class Phase(enum.IntEnum):
    IDLE = 0  # outside a training loop, or with nothing more that it could save
    TRAINING = 1
    SAVING = 2
    SAVED = 3


class _Field:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, progress: Progress, _: object) -> int:
        return progress._words[self._index]

    def __set__(self, progress: Progress, value: int) -> None:
        progress._words[self._index] = value


class Progress:
    """Each field has one writer. Without a path, nobody reads it."""

    # The launcher's.
    request = _Field(0)
    suspect_run = _Field(1)  # with suspect_step, where attempts keep failing
    suspect_step = _Field(2)
    # The rank's.
    phase = _Field(3)
    run = _Field(4)  # counts the script's Runs, and calls of train() or fit(), from 1
    step = _Field(5)  # the finished ones
    signal = _Field(6)  # that such a loop has caught
    is_in_step = _Field(7)
    _samples = _Field(8)

    def __init__(self, path: Path | None) -> None:
        size = 8 * (_FIELDS + _MOST_SAMPLES)
        if path is None:
            self._words = memoryview(bytearray(size)).cast("q")
            return
        with open(path, "a+b") as file:
            file.truncate(size)
            self._words = memoryview(mmap.mmap(file.fileno(), size)).cast("q")

    @property
    def samples(self) -> tuple[list[int], int]:
        """The first of the rank's indices in the suspect step, and how many it has."""
        return self._words[_FIELDS:][: self._samples].tolist(), self._samples

    def suspects(self, step: int) -> bool:
        """Whether attempts keep failing after that step of this run."""
        return self.suspect_run == self.run and self.suspect_step == step

    def note_samples(self, indices: Sequence[int]) -> None:
        for place, index in enumerate(indices[:_MOST_SAMPLES], _FIELDS):
            self._words[place] = index
        self._samples = len(indices)


@functools.cache
def _of_process(pid: int) -> Progress:
    path = os.environ.get(FILE, "")
    return Progress(Path(path) if os.path.exists(path) else None)


def own() -> Progress:
    return _of_process(os.getpid())


def launched_job() -> str:
    """The same on all ranks and in all attempts, or empty without instep's launcher."""
    return os.environ.get(JOB, "")


def first_ranks() -> int:
    """How many the job's first attempt had, or 0 without instep's launcher."""
    return int(os.environ.get(FIRST_RANKS, 0))


def grace_seconds() -> float:
    return float(os.environ.get(GRACE_SECONDS, DEFAULT_GRACE_SECONDS))
