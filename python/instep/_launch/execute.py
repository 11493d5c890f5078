"""``instep exec``: any command, with every Python process of it patched as it imports torch."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from instep import _C
from instep._launch import job, launch, worker
from instep._launch.summary import describe_status
from instep._waiting import poll

_NAME = "instep exec"
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_SECONDS_BEFORE_KILL = 5


def execute(command: Sequence[str], grace_period: float, resumes: bool) -> int:
    """Returns the command's status, as a shell gives it."""
    # srun's tasks run on other hosts, which share the working directory but not the temporary one.
    is_remote = os.path.basename(command[0]) == "srun" and os.access(".", os.W_OK)
    with launch.job_folder(grace_period, resumes, {}, os.getcwd() if is_remote else None) as folder:
        try:
            status, number = _run(command)
        except OSError as error:
            print(f"{_NAME}: cannot start {command[0]}: {error.strerror}.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        records = job.read(folder)
        if number and any(record.get("started") for record in records):
            # Launchers pass the signal on or do not, and exit with 0, 1 or whatever a rank did.
            _end_survivors(records, ((number, grace_period), (signal.SIGKILL, 0)))
            return 128 + number
        if status == 0:
            launch.report_success(_NAME, folder, job.is_claimed(worker.SEVERAL_RANKS))
            return 0
        steps = (0, grace_period), (signal.SIGTERM, _SECONDS_BEFORE_KILL), (signal.SIGKILL, 0)
        _end_survivors(records, steps)
        if not number:
            launch.report_failure(
                _NAME, folder, f"{_NAME}: {command[0]} {describe_status(status)}."
            )
        return status if status > 0 else 128 - status


def _run(command: Sequence[str]) -> tuple[int, int]:
    """Passes signals on. Returns the command's status, and the signal that told it to end."""
    received: list[int] = []
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        # A terminal sends Ctrl-C and Ctrl-\ to the command too, which must not get them twice.
        if children and not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):
            children[0].send_signal(number)

    with launch.handling_signals((*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2), pass_on):
        children.append(child := subprocess.Popen(command, close_fds=False))
        for number in tuple(received):
            child.send_signal(number)
        return child.wait(), next((n for n in received if n in _ENDING_SIGNALS), 0)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _end_survivors(records: Sequence[job.Record], steps: Sequence[tuple[int, float]]) -> None:
    """Ranks can outlive the command, as Lightning's do. Each step is a signal or 0, and a wait."""
    ranks = [r for r in records if r.get("started") and r["host"] == socket.gethostname()]

    def running() -> list[job.Record]:
        return [rank for rank in ranks if _C.process_start(rank["pid"]) == rank["started"]]

    for number, seconds in steps:
        for rank in running() if number else ():
            job.write_ending(rank["pid"], rank["rank"], rank["attempt"], None)
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank["pid"], number)
        poll(lambda: not running(), seconds)
