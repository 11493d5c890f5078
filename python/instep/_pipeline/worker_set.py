"""The workers of one pipe, as its caller sees them: requests, and the reasons why they fail."""

from __future__ import annotations

import contextlib
import queue
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from torch._C import _distributed_rpc
from torch.distributed import rpc
from torch.futures import Future

from instep import _C
from instep._pipeline import payloads, service
from instep._pipeline.layout import Placement
from instep._pipeline.service import Failure, Mode

_ANSWER_SECONDS = 5.0
# A function and its arguments.
Request = tuple[Callable[..., Any], tuple[Any, ...]]


def new_key() -> str:
    return uuid.uuid4().hex


def method(key: str, name: str, *args: object) -> Request:
    return service.invoke, (key, name, *args)


class WorkerSet:
    def __init__(self, placements: list[Placement]) -> None:
        self.key = new_key()
        self.placements = placements
        self.workers = list(dict.fromkeys(placement.worker for placement in placements))
        self.hosts: list[Any] = []  # the RRefs that keep the stages alive

    def mode(self) -> Mode:
        return Mode.current({placement.device.type for placement in self.placements})

    def ask(self, worker: str, request: Request, what: str) -> Any:
        return self.ask_each({worker: request}, what)[worker]

    def ask_all(self, request: Request, what: str) -> dict[str, Any]:
        return self.ask_each(dict.fromkeys(self.workers, request), what)

    def ask_each(self, requests: Mapping[str, Request], what: str) -> dict[str, Any]:
        """Raises as soon as any request fails."""
        finished: queue.SimpleQueue[str] = queue.SimpleQueue()
        futures, answers = {}, {}
        for worker, request in requests.items():
            try:
                futures[worker] = _send(worker, request)
            except Exception as error:
                raise self._explain(worker, what, repr(error)) from error
            futures[worker].add_done_callback(lambda _, worker=worker: finished.put(worker))  # type: ignore[misc]
        limit, since = service.timeout(), time.monotonic()
        for _ in futures:
            try:
                worker = finished.get(timeout=limit and max(0, since + limit - time.monotonic()))
                (answers[worker],) = futures[worker].value()
            except queue.Empty:
                worker = next(name for name in futures if name not in answers)
                raise self._explain(worker, what, f"no answer in {limit:g} s") from None
            except Exception as error:
                raise self._explain(worker, what, str(error)) from None
            if isinstance(failure := answers[worker], Failure):
                if failure.kind == "unknown":
                    raise self._explain(worker, what, failure.message)
                raise (ValueError if failure.kind == "argument" else _C.Error)(failure.message)
        return answers

    def tell_all(self, request: Request) -> None:
        """Waits for no answer, and does not mind if a worker is gone."""
        for worker in self.workers:
            with contextlib.suppress(RuntimeError):
                _send(worker, request)

    def look_for_losses(self, what: str) -> None:
        if lost := self._ping_workers()[0]:
            raise self._loss(lost, what)

    def _explain(self, worker: str, what: str, symptom: str) -> Exception:
        """The request that failed may only have been waiting for the worker at fault."""
        is_late = "no answer in" in symptom or "RPC ran for more than" in symptom
        if not _distributed_rpc._is_current_rpc_agent_set():
            return _C.Error(f"RPC has shut down, so {self._stages_on(worker)} cannot be reached.")
        lost, activities = self._ping_workers()
        if lost:
            return self._loss(lost, what)
        if is_late:
            busy = "".join(f"\n  {activity}" for activity in activities)
            return _C.Error(
                f"{what} took more than RPC's timeout of {service.timeout():g} s."
                f"{busy or f' No answer came from {self._stages_on(worker)}.'}\n"
                "If nothing is stuck, raise rpc_timeout in the options of rpc.init_rpc."
            )
        return _C.Error(f"{self._stages_on(worker)} failed in {what}: {symptom}")

    def _ping_workers(self) -> tuple[dict[str, str], list[str]]:
        """The workers that do not answer, with the reason, and what the others are busy with."""
        lost, activities, futures = {}, [], {}
        for worker in self.workers:
            try:
                futures[worker] = rpc.rpc_async(worker, service.activity, timeout=_ANSWER_SECONDS)
            except RuntimeError as error:
                lost[worker] = str(error)
        for worker, future in futures.items():
            try:
                activities.append(future.wait())
            except RuntimeError as error:
                lost[worker] = str(error)
        return lost, [activity for activity in activities if activity]

    def _loss(self, lost: Mapping[str, str], what: str) -> Exception:
        stages = " and ".join(map(self._stages_on, lost))
        reasons = "".join(f"\n  {worker}: {why.splitlines()[0]}" for worker, why in lost.items())
        return _C.PeerLostError(
            f"{stages} did not answer during {what}.{reasons}\n"
            "The worker has died, frozen or been cut off. Look for the cause in its own output."
        )

    def _stages_on(self, worker: str) -> str:
        return " and ".join(
            str(placement) for placement in self.placements if placement.worker == worker
        )


def _send(worker: str, request: Request) -> Future[Any]:
    function, args = request
    if service.is_here(worker):
        return service.start(function, args)
    future: Future[Any] = rpc.rpc_async(worker, service.serve, (function, payloads.on_cpu(args)))
    return future
