"""The per-user cache of compiled modules.

A module appears in it by one rename, so it is whole or absent, and reading it takes no lock and no
right to write. Each attempt compiles in a new temporary folder, and so inherits nothing from one
that was killed. The lock only saves work: where it does not reach across hosts, each builds once.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import socket
import stat
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from instep._binary import BuildError, build
from instep._binary.lock import locked
from instep._binary.progress import say, show_steps
from instep._binary.sources import Sources

_ELSEWHERE = (
    "Set INSTEP_CACHE to a folder that you can write to. For a read-only image, set it and run "
    "`instep build` when you make the image."
)


def cache_folder() -> Path:
    if chosen := os.environ.get("INSTEP_CACHE", "").strip():
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "instep")
    raise BuildError(f"this user has no home folder to keep the result in.\n{_ELSEWHERE}")


class Entry:
    """The place of the module for these sources, this torch, this Python and this C library.

    The compiler is no part of the key, since the machine that runs a job may have none.
    """

    def __init__(self, sources: Sources, torch_identity: Sequence[str]) -> None:
        key = _short_digest(sources.digest(), *torch_identity, build.MODULE, _c_library())
        version = re.sub(r"[^\w.+]", "_", torch_identity[0])
        self._sources = sources
        self._folder = cache_folder() / f"torch-{version}-{key}"
        self._log = self._folder / "build.log"
        self._failure = self._folder / "failure.txt"
        self.module = self._folder / build.MODULE

    def is_built(self) -> bool:
        # NFS may remember that a name was absent, but looks again when a folder is opened.
        try:
            return self.module.name in os.listdir(self._folder)
        except OSError:
            return False

    def require_trusted(self) -> None:
        """Whoever can replace the module can run code as this user."""
        for path in (self._folder.parent, self._folder, self.module):
            if objection := _distrust(path, may_be_sticky=path == self._folder.parent):
                raise BuildError(
                    f"it will not load code from {path}, since {objection}.\n"
                    "Set INSTEP_CACHE to a folder that only you, your group or root can write to."
                )

    def fill(self, torch_facts: str, reason: str, again: bool = False) -> None:
        """Builds the module, or waits for the process that is doing so and shares its outcome."""
        if build.INSIDE in os.environ:
            raise BuildError("this process is part of instep's own build, and cannot wait for it.")
        earlier_failure = _read(self._failure)
        try:
            self._folder.parent.mkdir(0o775, parents=True, exist_ok=True)
            self._folder.mkdir(0o775, exist_ok=True)
            # The builder stops a silent compiler first, and has more to say about it.
            patience = 1.25 * build.LONGEST_SILENCE
            spare = _temporary_folder() / f"{self._temporary_name()}.lock"
            with locked(self._folder / "lock", spare, lambda: _read(self._log), patience):
                if self.is_built() and not again:
                    return
                # Or every rank in turn would spend minutes to meet the same error.
                if (failure := _read(self._failure)) and failure != earlier_failure:
                    raise BuildError(failure.partition("\n")[2])
                self._attempt(torch_facts, reason)
        except OSError as error:
            raise BuildError(f"it cannot write to its cache: {error}.\n{_ELSEWHERE}") from None

    def _attempt(self, torch_facts: str, reason: str) -> None:
        start = time.monotonic()
        self._failure.unlink(missing_ok=True)
        with self._log.open("w", encoding="utf-8", errors="replace") as log:
            builder = build.Build(torch_facts, log, show_steps)
            say(f"{reason}. Compiling it once, which takes a few minutes, into {self._folder}")
            try:
                self._compile(builder)
            except BuildError as error:
                message = f"{error}\nThe whole output is in {self._log}"
                with contextlib.suppress(OSError):
                    self._failure.write_text(f"attempt {uuid.uuid4()}\n{message}", "utf-8")
                raise BuildError(message) from None
        say(f"built in {time.monotonic() - start:.0f} s.")

    def _compile(self, builder: build.Build) -> None:
        # With the host's name, since hosts may share TMPDIR and yet not see each other's locks.
        prefix = f"{self._temporary_name()}-{_short_digest(socket.gethostname())}-"
        for abandoned in _temporary_folder().glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as scratch:
            try:
                output = builder.from_scratch(self._sources, Path(scratch))
                content = (output / build.MODULE).read_bytes()
            except OSError as error:
                raise BuildError(f"the build in {scratch} failed: {error}.") from None
        self._publish(content)

    def _publish(self, content: bytes) -> None:
        partial = self._folder / f"{uuid.uuid4()}.partial"
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
            partial.chmod(partial.stat().st_mode & ~stat.S_IWOTH)  # under a umask of 0
            partial.replace(self.module)
        finally:
            partial.unlink(missing_ok=True)

    def _temporary_name(self) -> str:
        return f"instep-{_short_digest(str(self._folder), str(os.getuid()))}"


def _distrust(path: Path, may_be_sticky: bool) -> str:
    """Why another user could change ``path``, if one could."""
    try:
        status, mount = path.stat(), os.statvfs(path)
    except OSError:
        return ""  # then there is nothing to load
    if mount.f_flag & os.ST_RDONLY:
        return ""
    if status.st_uid not in (0, os.geteuid()):
        return f"it belongs to another user (uid {status.st_uid})"
    is_open = status.st_mode & stat.S_IWOTH and not (
        may_be_sticky and status.st_mode & stat.S_ISVTX
    )
    return "any user can write to it" if is_open else ""


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError as error:
        raise BuildError(
            f"it has nowhere to work: {error.strerror}.\n"
            "Set TMPDIR to a folder that you can write to."
        ) from None


def _short_digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:16]


def _c_library() -> str:
    """Hosts that share a home folder may run different systems."""
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (OSError, ValueError):
        return ""


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""
