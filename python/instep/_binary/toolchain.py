"""What a build needs from this machine. A lack is reported before anything is compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from instep._binary import BuildError

_COMPILERS = ("c++", "g++", "clang++")
_BYTES_PER_JOB = 3 << 29  # what the files that include most of torch's headers take to compile
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclasses.dataclass(frozen=True)
class Toolchain:
    cmake: str
    ninja: str
    jobs: int

    @classmethod
    def find(cls) -> Toolchain:
        _require_compiler()
        _require_python_headers()
        return cls(_program("cmake", "CMAKE_BIN_DIR"), _program("ninja", "BIN_DIR"), _jobs())


def _require_compiler() -> None:
    chosen = os.environ.get("CXX", "").strip()
    # As for CMake, options may follow the program's name.
    if any(map(shutil.which, (chosen, chosen.split()[0]) if chosen else _COMPILERS)):
        return
    lack = f"none of {', '.join(_COMPILERS)} is on PATH"
    if chosen:
        lack = f"CXX is {chosen!r}, which is not a program"
    raise BuildError(
        f"there is no C++ compiler: {lack}.\n"
        "Install one that has C++20 (`apt install g++`, `dnf install gcc-c++`), or name it in CXX. "
        "For a machine that cannot have one, run `instep build` on another with the same system, "
        "Python and torch, and copy its cache."
    )


def _require_python_headers() -> None:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        version = sysconfig.get_python_version()
        raise BuildError(
            f"Python's headers are not installed: there is no {header}.\n"
            f"Install them (`apt install python{version}-dev`, "
            f"`dnf install python{version}-devel`)."
        )


def _program(name: str, attribute: str) -> str:
    # The Python package's copy comes first: its environment need not have been activated.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    with contextlib.suppress(ImportError, AttributeError):
        folders.insert(0, getattr(importlib.import_module(name), attribute))
    if path := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return path
    raise BuildError(f"{name} is not installed.\nRun `{sys.executable} -m pip install {name}`.")


def _jobs() -> int:
    text = os.environ.get("MAX_JOBS", "").strip()
    if not text:
        return max(1, min(len(os.sched_getaffinity(0)), _memory() // _BYTES_PER_JOB))
    if not text.isdecimal() or int(text) == 0:
        raise BuildError(f"MAX_JOBS is {text!r}.\nUse a positive whole number, like 4.")
    return int(text)


def _memory() -> int:
    """A container may see all of its host's cores, yet have the memory for only a few compilers."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
