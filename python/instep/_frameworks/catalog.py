"""Which job wrote which of a framework's checkpoints: one small file for each, in ``_instep``.

An entry is written before its checkpoint gets its name, and counts only while the checkpoint holds
the entry's token. So neither a kill nor a file that is overwritten makes it name the wrong state.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from instep._checkpoints import files

NAME = "_instep"  # Trainer's uploads leave out names that begin with an underscore
ABOUT = "instep.json"  # in a checkpoint that is a folder


class Entry(NamedTuple):
    key: str  # which of the script's calls, and where a folder is shared, which command
    token: str
    path: str  # from the catalog's folder, so that both can be moved
    step: int
    is_scripts: bool  # whether the script asked for it. instep removes only its own.
    time: float
    job: str
    attempt: int
    command: str
    first_job: str  # the one that began the training, which --resume has carried on since
    began_at: str  # the checkpoint that the script named then
    is_finished: bool = False

    def recency(self) -> tuple[int, bool, float]:
        return self.step, self.is_finished, self.time


def new_token() -> str:
    return uuid.uuid4().hex


def holds(path: Path, token: str) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile, StopIteration):
        if path.is_dir():
            return token in (path / ABOUT).read_text()
        with zipfile.ZipFile(path) as archive:  # torch.save's
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return token.encode() in archive.read(name)
    return False


def discard(path: Path) -> None:
    """A folder loses its name first, so that nobody finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(unfinished(path)), ignore_errors=True)
        else:
            path.unlink()


def unfinished(path: Path, token: str = "") -> Path:
    """A name beside ``path`` that no framework takes for a checkpoint's."""
    return path.with_name(f"{NAME}-{token or new_token()}.part")


def publish(staged: Path, path: Path) -> None:
    """Gives a checkpoint its name, once all of it is on the disk."""
    if staged.is_dir() and path.is_dir():  # a framework would have written into it
        for other in path.iterdir():
            if other.name != ABOUT and not (staged / other.name).exists():
                duplicate(other, staged / other.name)
    for written in [*staged.rglob("*"), staged]:
        files.sync(written)
    old = path.rename(unfinished(path)) if path.is_dir() else None
    staged.replace(path)
    files.sync(path.parent)
    if old is not None:
        shutil.rmtree(old, ignore_errors=True)


def duplicate(source: Path, target: Path) -> None:
    """With hard links, where the file system has them."""
    if source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            duplicate(inner, target / inner.name)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Catalog:
    def __init__(self, folder: Path, key: str = "") -> None:
        self.folder = folder
        self._key = key

    def path_of(self, entry: Entry) -> Path:
        return Path(os.path.normpath(self.folder / entry.path))

    def _listed(self) -> Iterator[tuple[Path, Entry]]:
        for file in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                entry = Entry(**json.loads(file.read_bytes()))
                if self._key in ("", entry.key):
                    yield file, entry

    def entries(self) -> list[Entry]:
        """Those whose checkpoints are there, with the best to go on from first."""
        found = [entry for _, entry in self._listed() if holds(self.path_of(entry), entry.token)]
        return sorted(found, key=Entry.recency, reverse=True)

    def add(self, entry: Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        file = self.folder / f"{entry.token}-{zlib.crc32(entry.path.encode()):08x}.json"
        (staged := unfinished(file)).write_text(json.dumps(entry._asdict()))
        publish(staged, file)

    def supersede(self, newest: Entry, best: str | None) -> None:
        """Removes instep's own older checkpoints of that training, and forgets other trainings."""
        for file, entry in list(self._listed()):
            path = self.path_of(entry)
            if entry.first_job == newest.first_job:
                if entry.step > newest.step or entry.time >= newest.time:
                    continue  # it may still be waiting for its name
                if holds(path, entry.token):
                    if entry.is_scripts or (best and path == Path(best).resolve()):
                        continue
                    discard(path)
            elif path.parent == self.folder:  # which nobody could find any more
                discard(path)
            file.unlink(missing_ok=True)

    def remove_own(self, job: str) -> None:
        """When that job has succeeded."""
        for file, entry in list(self._listed()):
            if entry.job == job and (path := self.path_of(entry)).parent == self.folder:
                discard(path)
                file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
