"""What a rank knows about its job, and which checkpoint a call of the script goes on from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from instep import _C
from instep._frameworks.catalog import Entry, new_token
from instep._recovery import progress

CATALOG = "catalog"  # begins the names under which the launcher finds the job's catalogs
ID = "job"


@dataclasses.dataclass
class Job:
    """``remember(name, value)`` returns the first value that any attempt gave that name."""

    remember: Callable[[str, str], str]
    calls: int = 0  # of train() or fit() in this process
    first_job: str = ""  # of the checkpoints that this process has gone on from
    first_ranks: int = 0  # that the script's batch settings were meant for
    is_in_call: bool = False

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        self.calls, self.is_in_call = self.calls + 1, True
        try:
            yield
        finally:
            self.is_in_call = False

    @functools.cached_property
    def id(self) -> str:
        return self.remember(ID, progress.launched_job() or new_token())

    @property
    def attempt(self) -> int:
        return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)

    @property
    def resumes(self) -> bool:
        return bool(os.environ.get(progress.RESUME))

    @property
    def may_run_again(self) -> bool:
        return self.resumes or int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0) > 0

    @property
    def command(self) -> str:
        words = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
        return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


def choose(
    entries: Sequence[Entry],
    job: Job,
    ids: Collection[str],
    command: str,
    named: str,
    path_of: Callable[[Entry], Path],
) -> Entry | None:
    """``entries`` has the best first. ``ids`` are the job's on each host."""
    own = [entry for entry in entries if entry.job in ids]
    restarted = [e for e in own if e.command == command and e.attempt < job.attempt]
    others = [entry for entry in entries if entry not in own] if job.resumes else []
    if restarted:
        first_job = restarted[0].first_job
    elif others:
        first_job = max(others, key=lambda entry: entry.time).first_job
    else:
        return None
    found = [entry for entry in entries if entry in restarted + others]
    found = [entry for entry in found if entry.first_job == first_job]
    if restarted:
        return found[0]
    is_elsewhere = named not in ("", found[0].began_at, *(str(path_of(e)) for e in found))
    return None if is_elsewhere or job.first_job not in ("", first_job) else found[0]


def accumulation_for(batches: int, ranks: int, was: int, can_change: str) -> int:
    """For a step of ``batches`` in all. ``can_change`` is empty, or says why it cannot."""
    if batches % ranks == 0 and (ranks == was or not can_change):
        return batches // ranks
    fitting = [was] if can_change else [n for n in range(1, batches + 1) if batches % n == 0]
    listed = " or ".join(filter(None, [", ".join(map(str, fitting[:-1])), str(fitting[-1])]))
    raise _C.Error(
        f"the job trained on {was} rank{'s' * (was > 1)}, with {batches} batches in a step, and "
        f"{can_change or f'{ranks} ranks cannot share those evenly'}. Start it on {listed} "
        f"rank{'s' * (fitting != [1])}."
    )
