"""``instep checkpoints``: lists and checks a Run's folder, and exports weights."""

from __future__ import annotations

import datetime
import os
import sys
from pathlib import Path
from typing import NamedTuple

from instep._checkpoints import files
from instep._checkpoints.folder import groups_in, is_checkpoint, is_leftover, numbered_in
from instep._logger import list_names, printable
from instep._state.modules import plain_name

_SOUND = "sound"


class _Row(NamedTuple):
    path: Path
    step: int | None
    epoch: int | None
    time: float
    size: int
    state: str


def main(folder: Path, export: Path | None) -> int:
    try:
        rows = sorted(map(_row, _paths(folder)), key=lambda row: (row.step or 0, row.epoch or 0))
        if not rows:
            return _fail(f"there is no checkpoint in {folder}.")
        print(printable(_table(rows, folder)))
        if export is None:
            return int(not any(row.state.startswith(_SOUND) for row in rows))
        usable = [folder] if is_checkpoint(folder) else numbered_in(folder).values()
        sound = [row for row in rows if row.path in usable and row.state.startswith(_SOUND)]
        if not sound:
            return _fail(
                f"{folder} has no sound checkpoint that a Run would resume from. Name one."
            )
        count = _export(sound[-1].path, export)
    except (OSError, files.DamagedError) as error:
        return _fail(str(error))
    print(printable(f"wrote {count} tensors of step {sound[-1].step} to {export}"))
    return 0


def _fail(message: str) -> int:
    print(printable(f"instep: {message}"), file=sys.stderr)
    return 1


def _paths(folder: Path) -> list[Path]:
    if is_checkpoint(folder):
        return [folder]
    found: set[Path] = set()
    for parent in (folder, *groups_in(folder)):
        found.update(numbered_in(parent).values())
        found.update(p for p in parent.iterdir() if is_checkpoint(p) and not is_leftover(p.name))
    return sorted(found)


def _row(path: Path) -> _Row:
    step = epoch = None
    time, size = path.stat().st_mtime, sum(file.stat().st_size for file in path.iterdir())
    try:
        index = files.read_index(path)
        about = files.about(files.read(path, index, ["run"]))
        (step, epoch), time = about["position"][:2], about.get("time", time)
        non_finite = files.verify(path).non_finite if index.checksums else files.read_sound(path)[1]
        state = _SOUND if index.checksums else f"{_SOUND} (format 1 has no checksums)"
        if non_finite:
            state = f"not finite: {list_names(non_finite)}"
    except (files.DamagedError, ValueError, KeyError) as error:
        state = f"damaged: {error}"
    except files.NewerFormatError as error:
        state = str(error)
    return _Row(path, step, epoch, time, size, state)


def _table(rows: list[_Row], folder: Path) -> str:
    lines = [("checkpoint", "step", "saved", "size", "state")]
    for row in rows:
        name = row.path.name if row.path == folder else str(row.path.relative_to(folder))
        when = datetime.datetime.fromtimestamp(row.time).isoformat(" ", "seconds")
        step = "?" if row.step is None else str(row.step)
        lines.append((name, step, when, f"{row.size / 2**20:.1f} MiB", row.state))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _export(path: Path, target: Path) -> int:
    """Tied weights are written under each of their names, so ``load_state_dict`` finds all."""
    from safetensors.torch import save_file

    index = files.read_index(path)
    packed = files.read(path, index, [key for key in index.tensors if key.startswith("model.")])
    tensors = {plain_name(k.removeprefix("model.")): t.contiguous() for k, t in packed.items()}
    part = target.with_name(f"{target.name}.part-{os.getpid()}")
    try:
        part.touch()  # its error names the cause better than safetensors's would
        save_file(tensors, part, metadata={"format": "pt"})
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)
    return len(tensors)
