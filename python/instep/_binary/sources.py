"""The C++ sources and CMake files, which an installed package carries with it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from instep._binary import BuildError

PACKAGE = Path(__file__).resolve().parents[1]
CARRIED = "_sources"  # their folder in an installed package
_PROJECT = "CMakeLists.txt"
_FOLDERS = ("cmake", "csrc")


class Sources:
    """A snapshot, so that an edit or an upgrade during a build cannot get under the old digest."""

    def __init__(self, root: Path) -> None:
        paths = [root / _PROJECT]
        for top in _FOLDERS:
            for folder, _, names in os.walk(root / top):
                paths += [Path(folder, name) for name in names if not _is_an_editors(name)]
        self._files = {str(path.relative_to(root)): path.read_bytes() for path in paths}

    @classmethod
    def of(cls, package: Path) -> Sources:
        """Those that the package carries, or else those of the checkout that it lies in."""
        for root in (package / CARRIED, package.parents[1]):
            if (root / _PROJECT).is_file() and (root / "csrc").is_dir():
                return cls(root)
        raise BuildError(f"its sources are missing from {package / CARRIED}.\nInstall it again.")

    def digest(self) -> str:
        return _digest(self._files)

    def write_to(self, root: Path) -> None:
        for name, content in self._files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)


@functools.cache
def package_digest() -> str:
    """Of all the code, Python's too, since two commits can have one version number."""
    paths = (path for path in PACKAGE.rglob("*.py") if not _is_an_editors(path.name))
    files = {str(path.relative_to(PACKAGE)): path.read_bytes() for path in paths}
    with contextlib.suppress(BuildError):  # an image may have dropped them after building
        files[CARRIED] = Sources.of(PACKAGE).digest().encode()
    return _digest(files)


def _digest(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    return digest.hexdigest()


def _is_an_editors(name: str) -> bool:
    return name.startswith((".", "#")) or name.endswith("~")
