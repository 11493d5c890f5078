"""Changes torch in a process of an elastic job, so that the script can stay as it is."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import inspect
import json
import logging
import os
import signal
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C, _logger
from instep._comm import backend
from instep._elastic import records
from instep._elastic.connection import Options
from instep._elastic.group import LOSSES, ElasticGroup
from instep._elastic.link import Link

_PLUGIN = "instep_elastic"
_PR_SET_PDEATHSIG = 1


def install() -> None:
    settings: records.Settings = json.loads(os.environ[records.SETTINGS])
    if os.getppid() == settings["launcher"]:  # the other hosts take its end for its ranks' too
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    module: Any = dist.distributed_c10d
    initialize = module.init_process_group

    @functools.wraps(initialize)
    def initialize_elastic(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        if dist.is_initialized() or _PLUGIN.upper() in dist.Backend._plugins:
            _refuse("the default process group can be made only once")
        timeout = given.get("timeout") or dist.constants.default_pg_timeout
        options = Options(timeout, _accelerator_in(given.get("backend")), given.get("pg_options"))
        group = ElasticGroup(Link(settings, timeout), options)
        backend.register_group(_PLUGIN, group)
        initialize(_PLUGIN, store=c10d.HashStore(), rank=group.rank(), world_size=group.size())
        module._world.pg_map[group] = given["backend"], module._world.pg_map[group][1]
        _start(group)

    module.init_process_group = initialize_elastic
    vars(dist)["init_process_group"] = initialize_elastic
    module._new_group_with_tag = lambda *_, **__: _refuse("there can be no other process groups")


def _refuse(problem: str) -> NoReturn:
    error = _C.Error(f"under --elastic {problem}.")
    _logger.raise_logged(_logger.Logger(), error)


def _accelerator_in(name: str | None) -> str:
    parts = str(name).lower().replace(" ", "").split(",")
    others = [part for part in parts if part not in (backend.NAME, f"cpu:{backend.NAME}")]
    if len(others) != len(parts) - 1 or len(others) > 1 or not all(":" in p for p in others):
        _refuse(
            f'the backend cannot be {name!r}. Call init_process_group("instep") or, with GPUs,\n'
            'init_process_group("cpu:instep,cuda:nccl")'
        )
    return "".join(others)


def _start(group: ElasticGroup) -> None:
    logging.getLogger("instep").addFilter(_is_not_recovered)
    run_backward = torch.autograd.backward

    @functools.wraps(run_backward)
    def backward(*args: Any, **kwargs: Any) -> None:
        if torch._C._current_graph_task_id() != -1 or dist.group.WORLD is not group:
            return run_backward(*args, **kwargs)
        with group.guard:
            run_backward(*args, **kwargs)
        return group.check_backward()

    torch.autograd.backward = backward
    atexit.register(_say_goodbye, group.link, os.getpid())
    group.start()


def _is_not_recovered(entry: logging.LogRecord) -> bool:
    """Those errors are never raised, and their advice is to restart."""
    event: _logger.Event | None = getattr(entry, "event", None)
    return event is None or event.kind != "error" or event.data.get("cause") not in LOSSES


def _say_goodbye(link: Link, pid: int) -> None:
    """The others need not wait while Python unloads torch."""
    if os.getpid() == pid:
        with contextlib.suppress(dist.DistError):
            link.publish({"has_left": True})
