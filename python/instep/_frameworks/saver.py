"""The checkpoints of one call of ``train()`` or ``fit()``: finds them, and writes them whole."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from instep._checkpoints import claims
from instep._checkpoints.folder import explained
from instep._frameworks import catalog, job
from instep._frameworks.catalog import Catalog, Entry
from instep._frameworks.whole import Framework, Whole
from instep._recovery import progress
from instep._recovery.rounds import Rounds
from instep._state.marks import ChangedError


class Saver:
    """Making one and ``find`` are collective. Other commands may use a ``root`` that is shared."""

    def __init__(
        self, own: job.Job, framework: Framework, rounds: Rounds, root: Path, is_shared: bool
    ) -> None:
        self.first_step: int | None = None  # with which the call began, and which needs no save
        self._job = own
        self._framework = framework
        self._rounds = rounds
        # A script may name its folder after the time, and so differently on each rank and attempt.
        folder = rounds.gather(str(root.resolve() / catalog.NAME))[0]
        first = own.remember(f"{job.CATALOG} {own.command} {own.calls}", folder)
        found = rounds.gather([first if own.attempt else folder, own.command, own.id])
        (folder, command, first_job), self._ids = found[0], [theirs[2] for theirs in found]
        key = f"{own.calls} {command * is_shared}".strip()
        self._catalog = Catalog(Path(folder), key)
        self._entry = Entry(key, "", "", 0, False, 0, own.id, own.attempt, command, first_job, "")

    def find(self, named: str) -> Path | None:
        """The checkpoint to go on from, if not from the one that the script has ``named``."""
        named, path_of = named and str(Path(named).resolve()), self._catalog.path_of
        entries, command = self._catalog.entries(), self._entry.command
        mine = job.choose(entries, self._job, self._ids, command, named, path_of)
        choices = [Entry(*theirs) for theirs in self._rounds.gather(mine) if theirs]
        if (entry := max(choices, key=Entry.recency, default=None)) is None:
            self._entry = self._entry._replace(began_at=named)
            return None
        self._entry = self._entry._replace(first_job=entry.first_job, began_at=entry.began_at)
        self._job.first_job, path = entry.first_job, path_of(entry)
        problem = f"the job's newest checkpoint, {path}, cannot be read. Hosts must share it."
        self._rounds.raise_any("" if catalog.holds(path, entry.token) else problem)
        return path

    def interrupted(self) -> Path | None:
        """An earlier job's checkpoint, which only ``--resume`` would have gone on from."""
        entries = [] if self._job.resumes or self._job.attempt else self._catalog.entries()
        return next((self._catalog.path_of(e) for e in entries[:1] if not e.is_finished), None)

    def staging_for(self, path: Path, token: str) -> Path:
        """It also removes what earlier attempts left half written."""
        mine = f"{self._entry.first_job[:8]}-{self._job.attempt}-{self._job.id[:8]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in path.parent.glob(catalog.unfinished(path, f"{mine[:8]}-*").name):
            if mine not in left.name:
                catalog.discard(left)
        return catalog.unfinished(path, f"{mine}-{token}")

    def publish(
        self,
        staged: Path,
        path: Path,
        token: str,
        step: int,
        is_scripts: bool = True,
        is_finished: bool = False,
    ) -> None:
        """Enters a checkpoint in the catalog, and gives it its name."""
        place = os.path.relpath(path.parent.resolve() / path.name, self._catalog.folder)
        entry = self._entry._replace(token=token, path=place, step=step, time=time.time())
        entry = entry._replace(is_scripts=is_scripts, is_finished=is_finished)
        self._catalog.add(entry)
        catalog.publish(staged, path)
        self._catalog.supersede(entry, self._framework.best_path())

    def _own_entries(self) -> list[Entry]:
        return [e for e in self._catalog.entries() if e.first_job == self._entry.first_job]

    def note_finish(self) -> None:
        with contextlib.suppress(OSError):
            for entry in self._own_entries():
                self._catalog.add(entry._replace(is_finished=True))

    def save(self, whole: Whole, is_finished: bool) -> None:
        """A checkpoint that the script has not asked for, unless another rank has written it."""
        step, token, folder = whole.about["step"], catalog.new_token(), self._catalog.folder
        usual = self._framework.usual_path(whole.about)

        def is_saved() -> bool:
            found = [entry for entry in self._own_entries() if entry.step >= step]
            if is_finished:  # where the script's next call cannot overwrite it or rotate it away
                return any(e.is_finished and e.path == os.path.basename(e.path) for e in found)
            return bool(found) or step == self.first_step

        if is_saved():
            return
        with explained(f"step {step} could not be saved in {usual}", ChangedError):
            folder.mkdir(parents=True, exist_ok=True)
            claim = folder / f"writing-{step}-{self._job.attempt}"
            with claims.turn(claim, is_saved, progress.grace_seconds()):
                if is_saved():
                    return
                is_aside = is_finished or os.path.lexists(usual)
                path = folder / f"{token[:8]}-{usual.name}" if is_aside else usual
                staged = self.staging_for(path, token)
                try:
                    whole.check()
                    self._framework.write(whole, staged, token)
                    whole.check()
                    self.publish(staged, path, token, step, False, is_finished)
                finally:
                    catalog.discard(staged)
