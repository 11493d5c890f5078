"""A run's folder. Each checkpoint is written under another name, and never changed once renamed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from instep import _C
from instep._checkpoints import claims, files
from instep._logger import list_names
from instep._state.packing import Packed

# A checkpoint's step and epoch, which order it.
Key = tuple[int, int]

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)")
_GROUP = re.compile(r"group-\d+")
_LEFTOVER = re.compile(r".+\.part-[0-9a-f]{8}|\.writing-.+")
_REPLACED = re.compile(r"\.replaced-(.+)")


def name_of(key: Key) -> str:
    return f"step-{key[0]}-epoch-{key[1]}"


def is_free_name(name: str) -> bool:
    """Whether a checkpoint of the user's may have it."""
    is_ours = any(pattern.fullmatch(name) for pattern in (_NAME, _GROUP, _LEFTOVER))
    return bool(name) and not (is_ours or name.startswith(".") or set(name) & {os.sep, "\0"})


def is_leftover(name: str) -> bool:
    """Whether it is being written, or was by a writer that died."""
    return bool(_LEFTOVER.fullmatch(name) or _REPLACED.fullmatch(name) or name.startswith(".rank-"))


def is_checkpoint(path: Path) -> bool:
    return (path / ".metadata").is_file() or any(path.glob("*.distcp"))


def numbered_in(path: Path) -> dict[Key, Path]:
    """Oldest first."""
    matches = (_NAME.fullmatch(name) for name in os.listdir(path))
    return dict(sorted(((int(m[1]), int(m[2])), path / m[0]) for m in matches if m))


def groups_in(path: Path) -> list[Path]:
    return sorted(path / name for name in os.listdir(path) if _GROUP.fullmatch(name))


@contextlib.contextmanager
def explained(problem: str, *passing: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, (_C.Error, *passing)):
            raise
        # torch.save reports a full disk as an unexpected position in its file.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise _C.Error(f"{problem}: {type(cause or error).__name__}: {cause or error}") from error


class Folder:
    """``group`` is the first rank of the process group, if the job has several that save."""

    def __init__(self, root: Path, group: int | None, keep: int) -> None:
        self.root = root
        self.path = root if group is None else root / f"group-{group}"
        self._keep = keep
        self._owner: Path | None = None

    def create(self) -> None:
        if self.root.is_dir() and is_checkpoint(self.root):
            raise _C.Error(
                f"{self.root} is one checkpoint, and Run needs the folder that holds it. To go on "
                "from this one, copy it into an empty folder, and pass that."
            )
        self.path.mkdir(parents=True, exist_ok=True)

    def own(self, token: str, job: str) -> None:
        """Refuses a folder that another live job has, and clears what dead writers have left."""
        mine = self.path / f".owner-{token}"
        claims.make(mine, job)
        self._owner, now = mine, mine.stat().st_mtime
        for other in sorted(self.path.glob(".owner-*")):
            if other.name.rpartition("-")[0] == mine.name.rpartition("-")[0]:
                continue
            holder = claims.holder_of(other)
            if (is_alive := claims.is_alive(holder)) is None:
                # The launcher has already given up on the hosts of its job's earlier attempts.
                is_alive = holder.get("job") != job and claims.is_beating(other, now)
            if is_alive:
                raise _C.Error(
                    f"another job is using {self.path}: {claims.name_of(holder)}. Stop that job, "
                    "or pass another folder as checkpoint."
                )
            other.unlink(missing_ok=True)
        for path in list(self.path.iterdir()):
            if (replaced := _REPLACED.fullmatch(path.name)) and not (
                self.path / replaced[1]
            ).exists():
                path.rename(self.path / replaced[1])
            elif is_leftover(path.name):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)

    def beat(self) -> None:
        if (owner := self._owner) is not None:
            claims.beat(owner)

    def disown(self) -> None:
        if self._owner is not None:
            with contextlib.suppress(OSError):
                self._owner.unlink()
        self._owner = None

    def siblings(self) -> list[Path]:
        return [] if self.path == self.root else groups_in(self.root)

    def _common(self) -> list[Key]:
        """Those that every group has, since groups that exchange data must resume together."""
        keys = set(numbered_in(self.path))
        return sorted(keys.intersection(*map(numbered_in, self.siblings())))

    def newest_sound(self, warn: Callable[[str], None]) -> tuple[Path, Packed] | None:
        """Those that it passes over are renamed, unless it finds none."""
        bad = {}
        for key in reversed(self._common()):
            path = self.path / name_of(key)
            try:
                packed, non_finite = files.read_sound(path)
            except files.NewerFormatError as error:
                raise _C.Error(f"the checkpoint {path} cannot be read: {error}") from error
            except files.DamagedError as error:
                bad[path] = "damaged", f"the checkpoint {path} is damaged: {error}."
                continue
            if non_finite:
                names = list_names(non_finite)
                bad[path] = "not-finite", f"the checkpoint {path} has NaN or infinity in {names}."
                continue
            for passed, (mark, reason) in bad.items():
                aside = passed.with_name(f"{passed.name}.{mark}")
                shutil.rmtree(aside, ignore_errors=True)
                passed.rename(aside)
                warn(f"{reason} It is now {aside.name}, and the run goes on from an older one.")
            return path, packed
        if bad:
            reasons = "\n".join(reason for _, reason in bad.values())
            raise _C.Error(
                f"{reasons}\nThere is no older one. To start afresh, pass another folder."
            )
        return None

    def has(self, key: Key) -> bool:
        return (self.path / name_of(key)).exists()

    def claimed(self, key: Key, patience: float) -> contextlib.AbstractContextManager[None]:
        return claims.turn(self.path / f".writing-{name_of(key)}", lambda: self.has(key), patience)

    def write(self, name: str, packed: Packed, non_finite: Sequence[str]) -> None:
        """It replaces a checkpoint of that name."""
        part, target = self._part(name), self.path / name
        if target.exists() and not is_checkpoint(target) and not _NAME.fullmatch(name):
            raise _C.Error(f"{target} is no checkpoint, so it is not replaced. Use another name.")
        try:
            files.write(part, packed, non_finite)
            if self._owner is not None and not self._owner.exists():
                raise _C.Error(
                    f"another job has taken {self.path} over, so nothing is saved there."
                )
            replaced = self.path / f".replaced-{name}"
            shutil.rmtree(replaced, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                target.rename(replaced)
            part.rename(target)
            files.sync(self.path)
            self._remove(replaced)
        finally:
            shutil.rmtree(part, ignore_errors=True)

    def rotate(self, newest: Key) -> None:
        found = {key: path for key, path in numbered_in(self.path).items() if key <= newest}
        kept = set(list(found)[-self._keep :])
        kept.update([key for key in self._common() if key <= newest][-1:])
        kept.add(next((key for key in reversed(found) if _is_finite(found[key])), newest))
        for key in found.keys() - kept:
            self._remove(found[key])

    def _part(self, name: str) -> Path:
        return self.path / f"{name}.part-{os.urandom(4).hex()}"

    def _remove(self, path: Path) -> None:
        """So that a kill leaves no half of it under its name."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(self._part("removed")), ignore_errors=True)


def _is_finite(path: Path) -> bool:
    try:
        return not files.read_index(path).non_finite
    except (files.DamagedError, files.NewerFormatError):
        return False
