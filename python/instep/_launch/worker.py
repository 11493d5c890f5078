"""What ``instep run`` and ``instep exec`` do inside each process of a job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.process
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist

from instep import _C, _logger
from instep._comm import groups
from instep._comm.monitor import cause_of_exit
from instep._ddp import registry
from instep._ddp.adapter import ReducerAdapter
from instep._ddp.interfaces import Wrapper
from instep._frameworks import install
from instep._launch import allocator, grace, job, own_ranks, shuffle_check, warm
from instep._launch.input_check import InputCheck
from instep._patch import patch
from instep._version import __version__

# Claims in the job's folder.
SEVERAL_RANKS = "several ranks ran"
WRAPPED = "a model was wrapped"
TORCHRUN = "torch.distributed.elastic.multiprocessing.api"

AfterImport = Callable[[str, Callable[[ModuleType], None]], None]


def enter(after_import: AfterImport) -> None:
    """``after_import(name, action)`` calls ``action(module)`` as soon as that has been imported."""
    patch()
    allocator.install()
    shuffle_check.install()
    own_ranks.watch_rendezvous()
    extend_launchers(after_import)
    install.after_imports(after_import, job.remember)
    warm.note_import()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        job.claim(SEVERAL_RANKS, "yes")
    reporter = _Reporter()
    registry.listeners.append(reporter.on_wrapper)
    _logger.listeners.append(reporter.on_event)
    os.register_at_fork(after_in_child=reporter.start_afresh)
    atexit.register(lambda: reporter.on_exit(getattr(sys, "last_value", None)))
    _follow_children(reporter.on_exit)


def extend_launchers(after_import: AfterImport) -> None:
    for name, extend in (*grace.EXTENSIONS.items(), (TORCHRUN, own_ranks.tell_workers)):
        after_import(name, extend)


def _follow_children(on_exit: Callable[[BaseException | None], None]) -> None:
    """multiprocessing catches a child's exception, and its forks skip atexit."""
    process_class: Any = multiprocessing.process.BaseProcess
    run = process_class.run

    @functools.wraps(run)
    def run_followed(self: Any) -> None:
        try:
            run(self)
        except BaseException as error:
            on_exit(error)
            raise
        on_exit(None)

    process_class.run = run_followed


class _Reporter:
    """Keeps this process's record. A process that neither trains nor crashes writes none."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._record: job.Record = {}
        self._steps_at_diagnosis = 0

    def _write(self, news: job.Record) -> None:
        self._record = {**job.about_self(), **self._record, **news}
        if dist.is_initialized():
            self._record["rank"] = dist.get_rank()
        job.write(self._record)

    def on_wrapper(self, adapter: ReducerAdapter) -> None:
        adapter.on_inputs = InputCheck(adapter)
        if "started" not in self._record:
            job.claim(WRAPPED, "yes")
            self._write({"started": _C.process_start(os.getpid())})

    def on_event(self, log: _logger.Logger, event: _logger.Event) -> None:
        if event.kind == "transport" and (wrapper := _wrapper_with(log)) is not None:
            _say_active(wrapper, event.data["transport"])
        elif event.kind == "error" and _is_diagnosis(event) and not self._has_diagnosis():
            self._steps_at_diagnosis = _C.steps_of_process()
            ranks = _global_ranks(event.data.get("ranks", []), _wrapper_with(log))
            self._write(
                {"diagnosis": {"message": event.message, "ranks": ranks, "time": event.time}}
            )

    def _has_diagnosis(self) -> bool:
        """A process that has finished a step since has recovered."""
        return (
            bool(self._record.get("diagnosis"))
            and self._steps_at_diagnosis == _C.steps_of_process()
        )

    def on_exit(self, error: BaseException | None) -> None:
        error = cause_of_exit(error)
        if "exited" in self._record or not (self._record or error):
            return
        diagnosis = self._record["diagnosis"] if self._has_diagnosis() else None
        crash = None if error is None else job.describe_crash(error)
        self._write({"diagnosis": diagnosis, "crash": crash, "exited": time.time()})


def _is_diagnosis(event: _logger.Event) -> bool:
    """One rank's bad argument says nothing about the others, and a broken wrapper nothing new."""
    return "ranks" in event.data or event.data.get("cause") not in ("argument", "broken")


def _wrapper_with(log: _logger.Logger) -> Wrapper | None:
    return next((wrapper for wrapper in list(registry.wrappers) if wrapper.logger is log), None)


def _global_ranks(ranks: list[int], wrapper: Wrapper | None) -> list[int]:
    with contextlib.suppress(ValueError, KeyError, RuntimeError):  # the group may be gone
        if wrapper is not None and wrapper._group is not None:
            return [dist.get_global_rank(wrapper._group, rank) for rank in ranks]
    return list(ranks)


def _say_active(wrapper: Wrapper, cpu_transport: str) -> None:
    group = wrapper.process_group
    if group.rank() != 0 or not job.is_first_to(f"greet attempt {job.attempt_in()}"):
        return
    transport = cpu_transport
    if wrapper.device_type != "cpu" and (backend := groups.backend_for(group, wrapper.device)):
        transport = backend.name()
    ranks = f"{group.size()} rank{'s' * (group.size() > 1)}"
    message = f"instep {__version__} is active on {ranks}; transport: {transport}"
    print(message, file=sys.stderr, flush=True)
