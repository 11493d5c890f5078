"""The hook through which errors, warnings, plans and step statistics reach the user."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import itertools
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from instep import _C

_log = logging.getLogger("instep")
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "step": logging.DEBUG}
_LEVELS["run"] = logging.WARNING  # which is shown unless the program says otherwise
_MOST_RECENT = 100
_MOST_NAMES = 3


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that happened on this rank. docs/logging.md lists the kinds and their data."""

    kind: str
    message: str
    data: dict[str, Any]
    rank: int | None
    time: float


# They get the events of all loggers, other than steps.
listeners: list[Callable[[Logger, Event], None]] = []


class Logger:
    """Receives each error before it is raised, and every other event.

    Events go to the callbacks and to Python's ``logging`` under the name "instep".
    """

    def __init__(self) -> None:
        self._callbacks: collections.OrderedDict[int, Callable[[Event], object]] = (
            collections.OrderedDict()
        )
        self._recent: collections.deque[Event] = collections.deque(maxlen=_MOST_RECENT)
        self._rank = dist.get_rank() if dist.is_initialized() else None
        self._error = ""
        self._output: logging.Logger | logging.LoggerAdapter[Any] = _log
        self._handle = _C.LoggerHandle(self)
        self._handle.set_wants_steps(_log.isEnabledFor(logging.DEBUG))

    def add_callback(self, callback: Callable[[Event], object]) -> RemovableHandle:
        """Call ``callback(event)`` for every event until the returned handle's ``remove()``.

        It may be called from any thread, and must not communicate with other ranks. If it raises,
        the exception is logged and training goes on.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}.")
        handle = RemovableHandle(self._callbacks)
        self._callbacks[handle.id] = callback
        self._handle.set_wants_steps(True)
        return handle

    @property
    def events(self) -> list[Event]:
        """The latest 100 events other than steps, oldest first."""
        return list(self._recent)

    def set_error_and_log(self, error: str) -> None:
        """Record an error. torch's logger has the same method."""
        self._receive("error", error, {"cause": "argument"})

    def set_runtime_stats_and_log(self) -> None:
        """For subclasses that copy torch's forward. Every step is measured anyway."""

    def _receive(self, kind: str, message: str, data: dict[str, Any]) -> None:
        event = Event(kind, message, data, self._rank, time.time())
        if kind == "error":
            self._error = message
        if kind != "step":
            self._recent.append(event)
            for listener in listeners:
                listener(self, event)
        prefix = "" if self._rank is None else f"[instep on {self._rank}] "
        level = _LEVELS.get(kind, logging.INFO)
        self._output.log(level, "%s%s", prefix, message, extra={"event": event})
        for callback in list(self._callbacks.values()):
            try:
                callback(event)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                _log.exception("%sa logger callback raised; training goes on", prefix)


# For the rest of the package. They are not methods, since Logger's methods are public.


def record(log: Logger, kind: str, message: str, data: dict[str, Any]) -> None:
    log._receive(kind, message, data)


def raise_logged(log: Logger, error: Exception, cause: str = "argument", **data: Any) -> NoReturn:
    record(log, "error", str(error), {"cause": cause, **data})
    raise error


def handle_of(log: Logger) -> _C.LoggerHandle:
    return log._handle


def last_error_of(log: Logger) -> str:
    return log._error


def logger_for_rank(rank: int) -> Logger:
    """For use before the default process group exists."""
    log = Logger()
    log._rank = rank
    return log


def is_from_signal_handler(error: BaseException) -> bool:
    """Python calls a handler with the frame that it interrupts, which ordinary code never does."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        names, rest, _, values = inspect.getargvalues(frame)
        arguments = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
        if any(argument is caller for argument in arguments):
            return True
    return False


def printable(text: str) -> str:
    """Text that came from bytes, as a file name does, need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def list_names(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def by_global_rank(values: Sequence[str], ranks: Sequence[int]) -> list[str]:
    """For the core's tables, which leave out the ranks whose value is empty."""
    by_rank = dict(zip(ranks, values, strict=True))
    return [by_rank.get(rank, "") for rank in range(max(ranks) + 1)]


def format_by_rank(values: Sequence[str], ranks: Sequence[int]) -> str:
    return _C.format_by_rank(by_global_rank(values, ranks), "  ").rstrip("\n")


def adapt_logger(logger: object) -> Logger:
    """Turn the ``logger=`` argument (ours, torch's, Python's or None) into one of ours."""
    if isinstance(logger, Logger):
        return logger
    ours = Logger()
    if isinstance(logger, logging.Logger | logging.LoggerAdapter):
        ours._output = logger
    elif logger is not None:
        report = getattr(logger, "set_error_and_log", None)
        if report is None:
            raise TypeError(
                "logger must be an instep.Logger, a torch.distributed.Logger, a logging.Logger or "
                f"None, not {type(logger).__name__}."
            )
        ours.add_callback(lambda event: event.kind == "error" and report(event.message))
    return ours
