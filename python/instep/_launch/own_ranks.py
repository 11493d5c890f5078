"""Refuses a script that starts its own ranks under torchrun, where they would wait for ever.

It refuses only what cannot work: ranks that look for a store which nobody keeps, and two copies of
the script whose ranks have the same numbers at the same store.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from instep import _C
from instep._launch import grace, job
from instep._logger import Logger, raise_logged

_LAUNCHED = "_INSTEP_LAUNCHED"  # what torchrun said, since the script may overwrite it


def tell_workers(api: ModuleType) -> None:
    """In the launcher. ``api`` is torchrun's module for starting processes."""
    start = api.PContext.start

    @functools.wraps(start)
    def start_told(self: Any) -> None:
        for environment in self.envs.values():
            told = (environment.get(name, "") for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
            environment[_LAUNCHED] = ",".join(told)
        start(self)

    api.PContext.start = start_told


def watch_rendezvous() -> None:
    """In every process."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]  # a function hides the module
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_checked(
        hostname: Any, port: Any, rank: Any, world_size: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _check(str(port), str(rank), str(world_size))
        return create(hostname, port, rank, world_size, *args, **kwargs)

    rendezvous._create_c10d_store = create_checked


def _check(port: str, rank: str, size: str) -> None:
    if _LAUNCHED not in os.environ:
        return
    told_rank, told_size, told_port = os.environ[_LAUNCHED].split(",")
    if (rank, size) == (told_rank, told_size) and multiprocessing.parent_process() is None:
        return
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and port != told_port:
        _refuse(
            f"they would wait at port {port} for a store that the launcher keeps at {told_port}"
        )
    if not job.claim(f"rank {rank} at port {port} in attempt {job.attempt_in()}", told_rank):
        _refuse("each copy of the script would start the same ones")


def _refuse(reason: str) -> NoReturn:
    job.claim(grace.WAIVED, "refused")
    error = _C.Error(
        f"this script starts its own ranks, and under a launcher {reason}.\n"
        "Start it with `instep exec python SCRIPT ...` in place of `instep run`."
    )
    raise_logged(Logger(), error, "own_ranks")
