"""Makes launchers wait for the survivors of a failed rank, so that those can save.

torchrun, ``torch.multiprocessing.spawn`` and Lightning each end all ranks as soon as one fails, and
only the second has a setting for it. Each change here also records how the ranks ended.
"""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing.connection
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from instep import _C
from instep._launch import job
from instep._recovery import progress
from instep._waiting import poll

# A claim in the job's folder: the ranks have nothing to save.
WAIVED = "no grace period"
QUIET_SECONDS = 2.0  # after which a launcher says what it waits for


@dataclasses.dataclass(frozen=True)
class Member:
    rank: int
    pid: int
    status: Callable[[], int | None]  # None while it runs


def await_survivors(members: Sequence[Member], attempt: int) -> None:
    """Returns once all have ended, or the grace period has."""
    seconds, running = progress.grace_seconds(), list(members)

    def is_over() -> bool:
        for member in list(running):
            if (status := member.status()) is not None:
                job.write_ending(member.pid, member.rank, attempt, status)
                running.remove(member)
        return not running or job.is_claimed(WAIVED)

    if poll(is_over, min(seconds, QUIET_SECONDS)):
        return
    if seconds > QUIET_SECONDS:
        say_waiting("a rank has failed", seconds, sorted(member.rank for member in running))
        if poll(is_over, seconds - QUIET_SECONDS):
            return
    for member in running:
        job.write_ending(member.pid, member.rank, attempt, None)


def say_waiting(cause: str, seconds: float, ranks: Sequence[int]) -> None:
    message = f"instep: {cause}. Waiting up to {seconds:g} s for {_C.name_ranks(ranks)} to exit."
    print(message, file=sys.stderr, flush=True)


def extend_torchrun(api: ModuleType) -> None:
    close = api.SubprocessContext.close

    @functools.wraps(close)
    def close_after_grace(self: Any, *args: Any, **kwargs: Any) -> None:
        processes = {place: handler.proc for place, handler in self.subprocess_handlers.items()}
        # With arguments, it passes on a signal that the launcher has had.
        if not (args or kwargs) and any(process.poll() for process in processes.values()):
            members = [
                Member(int(self.envs[place].get("RANK", place)), process.pid, process.poll)
                for place, process in processes.items()
            ]
            await_survivors(members, job.attempt_in(self.envs[0]))
        close(self, *args, **kwargs)

    api.SubprocessContext.close = close_after_grace
    # That line names whichever failed rank comes first, which is often a survivor.
    api.logger.addFilter(lambda record: not str(record.msg).startswith("failed (exitcode"))


def extend_spawn(spawn: ModuleType) -> None:
    join = spawn.ProcessContext.join

    @functools.wraps(join)
    def join_with_grace(self: Any, timeout: Any = None, grace_period: Any = None) -> Any:
        if grace_period is not None or not self.sentinels:
            return join(self, timeout, grace_period)
        for sentinel in multiprocessing.connection.wait(self.sentinels, timeout):
            place = self.sentinels.pop(sentinel)
            self.processes[place].join()
            if self.processes[place].exitcode != 0:
                own = job.about_self()["rank"]  # a rank's children are its helpers
                members = [
                    Member(
                        rank if own is None else own,
                        process.pid,
                        functools.partial(getattr, process, "exitcode"),
                    )
                    for rank, process in enumerate(self.processes)
                ]
                await_survivors(members, job.attempt_in())
                self.sentinels = {sentinel: place}  # so that torch's exception names this rank
                return join(self, 0)
        return not self.sentinels

    spawn.ProcessContext.join = join_with_grace


def extend_lightning(launcher: ModuleType) -> None:
    observer = getattr(launcher, "_ChildProcessObserver", None)
    if observer is None or (terminate_all := getattr(observer, "_terminate_all", None)) is None:
        return

    @functools.wraps(terminate_all)
    def terminate_after_grace(self: Any) -> None:
        # This runs on a thread of the host's first rank, and ends with it.
        first = getattr(sys.modules["torch"].distributed.group.WORLD, "rank", int)()
        members = [Member(first, os.getpid(), lambda: None)]
        members += [
            Member(r, p.pid, p.poll) for r, p in enumerate(self._child_processes, first + 1)
        ]
        await_survivors(members, job.attempt_in())
        terminate_all(self)

    observer._terminate_all = terminate_after_grace


# By the name of the module that each one changes.
EXTENSIONS: dict[str, Callable[[ModuleType], None]] = {
    "torch.distributed.elastic.multiprocessing.api": extend_torchrun,
    "torch.multiprocessing.spawn": extend_spawn,
    "lightning.fabric.strategies.launchers.subprocess_script": extend_lightning,
    "lightning_fabric.strategies.launchers.subprocess_script": extend_lightning,
}
