"""Runs CMake and ninja, follows their progress, and puts their failure into words."""

from __future__ import annotations

import os
import re
import select
import subprocess
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from instep._binary import BuildError
from instep._binary.sources import Sources
from instep._binary.toolchain import Toolchain

MODULE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
STAMP = "_built_for.txt"  # written beside the module, with the identity of its torch
# Set for the programs that a build starts, among which is Python.
INSIDE = "_INSTEP_BUILDING"
LONGEST_SILENCE = 900.0  # seconds

_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_FAULT = re.compile(r"CMake Error|\berror\b ?:|undefined reference|No space left", re.IGNORECASE)
_LINES_QUOTED = 10
_GRACE_SECONDS = 5

Progress = Callable[[int, int], None]  # steps done, steps in all


def supports(torch_version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2])) >= (2, 11)


class Build:
    """Compiles for the torch that ``describe_torch`` gave ``torch_facts`` for."""

    def __init__(self, torch_facts: str, log: TextIO, progress: Progress | None = None) -> None:
        self._tools = Toolchain.find()
        self._torch_facts = torch_facts
        self._log = log
        self._progress = progress

    def from_scratch(self, sources: Sources, scratch: Path) -> Path:
        """Writes only under ``scratch``. Returns the folder that holds the module and its stamp."""
        sources.write_to(scratch / "source")
        self.update(scratch / "source", scratch / "build", scratch / "output", "-DINSTEP_UNITY=ON")
        return scratch / "output"

    def update(self, source: Path, folder: Path, output: Path, *extra: str) -> None:
        """Compiles whatever is out of date in the build folder."""
        tools = self._tools
        options = {
            "Python_EXECUTABLE": sys.executable,
            "INSTEP_TORCH": self._torch_facts,
            "INSTEP_OUTPUT_DIR": output,
            "CMAKE_MAKE_PROGRAM": tools.ninja,
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self._run([tools.cmake, "-S", source, "-B", folder, "-G", "Ninja", *definitions, *extra])
        # Not through `cmake --build`, which would not pass on a request to stop.
        self._run([tools.ninja, "-C", folder, "-j", str(tools.jobs), "_C"])

    def _run(self, command: list[str | Path]) -> None:
        print("$", *command, file=self._log, flush=True)
        lines = []
        # If this process is killed, the pipe breaks and ends the build with it.
        with subprocess.Popen(
            command,
            env=os.environ | {INSIDE: "1", "NINJA_STATUS": "[%f/%t] ", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            try:
                for line in _output_of(process):
                    lines.append(line)
                    print(line, file=self._log, flush=True)
                    if self._progress and (step := _STEP.match(line)):
                        self._progress(int(step[1]), int(step[2]))
            except BaseException:
                _stop(process)
                raise
        if process.returncode != 0:
            raise BuildError(_explain(Path(command[0]).name, process.returncode, lines))


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # on which ninja ends its compilers
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def _output_of(process: subprocess.Popen[bytes]) -> Iterator[str]:
    assert process.stdout is not None
    pipe, rest = process.stdout.fileno(), b""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while poll.poll(LONGEST_SILENCE * 1000):
        if not (chunk := os.read(pipe, 1 << 16)):
            yield from rest.decode(errors="replace").splitlines()
            return
        whole, _, rest = (rest + chunk).rpartition(b"\n")
        yield from whole.decode(errors="replace").splitlines()
    raise BuildError(
        f"the build made no progress for {LONGEST_SILENCE:g} s, and was stopped.\n"
        "If the machine is short of memory, set MAX_JOBS=1."
    )


def _explain(program: str, status: int, lines: list[str]) -> str:
    faults = (number for number, line in enumerate(lines) if _FAULT.search(line))
    first = next(faults, max(0, len(lines) - _LINES_QUOTED))
    quoted = "\n".join(line[:300] for line in lines[first : first + _LINES_QUOTED] if line.strip())
    if re.search(r"Killed|out of memory|memory exhausted", quoted):
        advice = "The compiler seems to have run out of memory. Set MAX_JOBS=1."
    elif "No space left" in quoted:
        advice = "Free some space, or set TMPDIR to a folder that has it."
    else:
        advice = (
            "instep needs a compiler that has C++20; CXX chooses one. If torch is newer than "
            "this release of instep, upgrade instep."
        )
    ending = f"failed with status {status}" if status > 0 else f"was killed by signal {-status}"
    return f"{program} {ending}.\n{textwrap.indent(quoted, '  ')}\n{advice}"
