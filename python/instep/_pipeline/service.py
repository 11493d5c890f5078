"""How a worker takes requests: on threads of its own, answering with a result or a ``Failure``."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import torch
from torch._C import _distributed_rpc
from torch.distributed import rpc
from torch.futures import Future

from instep._pipeline.payloads import on_cpu

# Requests wait for each other, so on RPC's few threads they could leave none to deliver with.
_threads = ThreadPoolExecutor(256, "instep-pipeline")
# Callers own these through RRefs, and name them by key: passing an RRef costs three messages.
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# A checkpoint rewinds the process's random generator, so layers run one at a time.
_computing = threading.Lock()
_activity: str | None = None


@dataclasses.dataclass
class Failure(Exception):
    """A "stage" or an "argument" is to blame. If "unknown", the cause may lie on another worker."""

    message: str
    kind: Literal["stage", "argument", "unknown"] = "stage"

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.message, self.kind)


class Mode(NamedTuple):
    """What the caller's thread has switched on."""

    records: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def current(cls, device_types: set[str]) -> Mode:
        casting = [
            kind
            for kind in sorted(device_types)
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ]
        return cls(
            torch.is_grad_enabled(), tuple((k, torch.get_autocast_dtype(k)) for k in casting)
        )

    @contextlib.contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        dtype = dict(self.autocast).get(device.type)
        casting = torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext()
        with torch.set_grad_enabled(self.records), casting:
            yield


def timeout() -> float | None:
    return _distributed_rpc.get_rpc_timeout() or None


def patience() -> float | None:
    """Longer than the caller waits, since it can tell why. This is for when the caller is gone."""
    return (seconds := timeout()) and 2 * seconds


def is_here(worker: str) -> bool:
    return bool(rpc.get_worker_info().name == worker)


def register(key: str, thing: object) -> None:
    _objects[key] = thing


def find(key: str) -> Any:
    return _objects.get(key)


def invoke(key: str, method: str, *args: object) -> Any:
    return getattr(_objects[key], method)(*args)


def activity() -> str | None:
    return _activity


@contextlib.contextmanager
def computing(who: object, what: str) -> Iterator[None]:
    """Runs the user's code, and lays any exception at ``who``'s door."""
    global _activity
    if not _computing.acquire(timeout=patience() or -1):
        raise Failure(f"{who} could not start {what}", "unknown")
    _activity = f"{who} is still in {what}"
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"{who} failed in {what}: {_explain(error)}") from None
    finally:
        _activity = None
        _computing.release()


def _explain(error: BaseException) -> str:
    summary = traceback.format_exception_only(error)[-1].strip()
    return f"{summary}\n\nOn the worker:\n{traceback.format_exc().rstrip()}"


def start(function: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            result = function(*args)
        except Failure as failure:
            result = Failure(failure.message, failure.kind)  # without the frames and their tensors
        except BaseException as error:
            result = Failure(_explain(error), "unknown")
        future.set_result([result])

    _threads.submit(run)
    return future


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def serve(function: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
    return start(lambda: on_cpu(function(*args)), ())
