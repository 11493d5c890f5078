"""A worker's stages of one pipe, and its part in one call of that pipe."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import rpc
from torch.futures import Future

from instep._pipeline import payloads, phonies, service
from instep._pipeline.layout import Layer, Placement
from instep._pipeline.payloads import Gradients, Payload
from instep._pipeline.remote_value import RemoteValue
from instep._pipeline.service import Failure, Mode
from instep._pipeline.stage import Record, Stage

# Whether it goes forwards, the stage that it is for, and the micro-batch.
_Address = tuple[bool, int, int]


class CallPlan(NamedTuple):
    """One call of a pipe."""

    key: str
    placements: list[Placement]
    chunks: int  # as asked for
    count: int  # type: ignore[assignment]  # as the batch allows
    checkpointed: int
    mode: Mode
    context: int | None

    @property
    def output_key(self) -> str:
        return f"{self.key}/output"


def schedule(placements: list[Placement], count: int, worker: str) -> list[tuple[int, int]]:
    """The stages and micro-batches that a worker runs, in order. Backward takes them in reverse.

    A micro-batch moves on by one worker each tick. All workers go by ticks, so none waits for one
    that waits for it, and random layers draw in the same order on every run.
    """
    hops, tasks = 0, []
    for placement in placements:
        hops += placement.index > 0 and placement.worker != placements[placement.index - 1].worker
        if placement.worker == worker:
            tasks += [(chunk + hops, placement.index, chunk) for chunk in range(count)]
    return [(index, chunk) for _, index, chunk in sorted(tasks)]


class _GradBuffer:
    """One context's gradients, until its anchor returns them to distributed autograd."""

    def __init__(self) -> None:
        self.totals: dict[Tensor, Tensor] = {}
        self.lock = threading.Lock()

    def add(self, totals: dict[Tensor, Tensor]) -> None:
        with self.lock:
            for param, gradient in totals.items():
                self.totals[param] = (
                    gradient + self.totals[param] if param in self.totals else gradient
                )

    def take(self, params: list[Tensor]) -> Gradients:
        with self.lock:
            return [self.totals.pop(param, None) for param in params]


class StageHost:
    """The stages that one pipe has on this worker."""

    def __init__(self) -> None:
        self.stages: dict[int, Stage] = {}
        self.grad_buffers: weakref.WeakValueDictionary[int, _GradBuffer] = (
            weakref.WeakValueDictionary()
        )

    def add(self, placement: Placement, layers: list[Layer]) -> None:
        self.stages[placement.index] = Stage(placement, layers)

    def parameter_rrefs(self) -> dict[int, list[Any]]:
        return {i: [rpc.RRef(p) for p in s.module.parameters()] for i, s in self.stages.items()}

    def train(self, mode: bool) -> None:
        for stage in self.stages.values():
            with service.computing(stage.placement, "train()" if mode else "eval()"):
                stage.module.train(mode)

    def state(self, index: int) -> dict[str, Any]:
        with service.computing(self.stages[index].placement, "state_dict()"):
            return self.stages[index].module.state_dict()

    def load(self, index: int, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        with service.computing(self.stages[index].placement, "load_state_dict()"):
            missing, unexpected = self.stages[index].module.load_state_dict(state, strict=False)
        return missing, unexpected

    def begin(self, plan: CallPlan) -> Any:
        return rpc.RRef(Pass(self, plan))

    def anchor(self, context: int) -> Tensor | None:
        """RPC records its journey to the caller, which ties the parameters to the context."""
        params: list[Tensor] = [
            param
            for stage in self.stages.values()
            for param in stage.module.parameters()
            if param.requires_grad and not nn.parameter.is_lazy(param)
        ]
        if not params:
            return None
        grad_buffer = self.grad_buffers.setdefault(context, _GradBuffer())
        return phonies.phony(params, lambda _: grad_buffer.take(params))


def create_host(key: str) -> Any:
    service.register(key, host := StageHost())
    return rpc.RRef(host)


def deliver(key: str, address: _Address, item: object) -> None:
    if (call := service.find(key)) is not None:  # or the caller has given up on it
        call.receive(address, item)


class Pass:
    """This worker's part in one call, from the forward until the caller drops the result."""

    def __init__(self, host: StageHost, plan: CallPlan) -> None:
        self._host = host
        self._plan = plan
        self._last = len(plan.placements) - 1
        self._tasks = schedule(plan.placements, plan.count, rpc.get_worker_info().name)
        self._records: dict[tuple[int, int], Record] = {}
        self._sends: list[Future[None]] = []
        self._input_shapes: list[list[torch.Size]] = []
        self._output_shapes: list[list[torch.Size]] = []
        self._output: RemoteValue | None = None
        # Behind the condition.
        self._arrival = threading.Condition()
        self._inbox: dict[_Address, Any] = {}
        self._is_abandoned = False
        service.register(plan.key, self)

    def forward(self, batch: Payload | None) -> bool:
        """The first stage's worker gets the batch. The last's says whether there is a gradient."""
        plan = self._plan
        if batch is not None:
            if plan.checkpointed:  # a caller in this process may refill its tensors before backward
                batch = batch._replace(tensors=[tensor.clone() for tensor in batch.tensors])
            parts = payloads.split(batch, plan.chunks, plan.count)
            self._input_shapes = payloads.shapes_of(parts)
            for chunk, part in enumerate(parts):
                self.receive((True, 0, chunk), part)
        outputs = []
        for index, chunk in self._tasks:
            stage, payload = self._host.stages[index], self._take((True, index, chunk))
            with service.computing(stage.placement, self._name("forward", chunk)):
                result, record = stage.forward(payload, plan.mode, chunk < plan.checkpointed)
                if plan.mode.records:
                    self._records[index, chunk] = record
                if index == self._last:
                    outputs.append(result)
                else:
                    self._send((True, index + 1, chunk), result)
        self._finish_sends()
        return self._hold(outputs) if outputs else False

    def _hold(self, outputs: list[Payload]) -> bool:
        placement = self._plan.placements[-1]
        with service.computing(placement, "joining the micro-batches"):
            whole = payloads.join(outputs)
            self._output_shapes = payloads.shapes_of(outputs)
            leaves = whole.leaves_on(placement.device)
        self._output = RemoteValue(self._plan.output_key, placement, whole, leaves, leaves)
        return any(whole.need_gradients)

    def backward(self, arrived: list[Gradients], retains: bool) -> Gradients | None:
        """The last stage's worker gets the output's gradients. The first's returns the input's."""
        plan = self._plan
        if self._output is not None:
            whole = self._output.backward("the output", arrived, retains)
            for chunk, part in enumerate(
                payloads.split_gradients(whole, self._output_shapes, plan.count)
            ):
                self.receive((False, self._last, chunk), part)
        totals: dict[Tensor, Tensor] = {}
        inputs: list[Gradients] = []
        for index, chunk in reversed(self._tasks):
            stage = self._host.stages[index]
            record = self._records[index, chunk] if retains else self._records.pop((index, chunk))
            if record.outputs is None:  # while the later stages work on the gradient
                with service.computing(stage.placement, self._name("recomputation", chunk)):
                    stage.recompute(record, plan.mode)
            gradients = self._take((False, index, chunk))
            with service.computing(stage.placement, self._name("backward", chunk)):
                result = stage.backward(record, gradients, totals, retains)
                if index == 0:
                    inputs.insert(0, result)
                else:
                    self._send((False, index - 1, chunk), result)
        self._finish_sends()
        self._hand_over(totals)
        return payloads.join_gradients(inputs, self._input_shapes) if inputs else None

    def _hand_over(self, totals: dict[Tensor, Tensor]) -> None:
        if self._plan.context is None:
            with service.computing(
                self._plan.placements[self._tasks[0][0]], "its parameters' hooks"
            ):
                payloads.run_backward(list(totals), list(totals.values()), False)
        elif (grad_buffer := self._host.grad_buffers.get(self._plan.context)) is not None:
            grad_buffer.add(totals)

    def _name(self, what: str, chunk: int) -> str:
        return f"the {what} of micro-batch {chunk + 1} of {self._plan.count}"

    def receive(self, address: _Address, item: object) -> None:
        with self._arrival:
            self._inbox[address] = item
            self._arrival.notify()

    def abandon(self) -> None:
        with self._arrival:
            self._is_abandoned = True
            self._arrival.notify()

    def _take(self, address: _Address) -> Any:
        limit = service.patience()
        with self._arrival:
            self._arrival.wait_for(lambda: self._is_abandoned or address in self._inbox, limit)
            if self._is_abandoned or address not in self._inbox:
                raise Failure(f"{self._plan.placements[address[1]]} gave up waiting", "unknown")
            return self._inbox.pop(address)

    def _send(self, address: _Address, item: object) -> None:
        worker = self._plan.placements[address[1]].worker
        if service.is_here(worker):
            self.receive(address, item)
        else:
            arguments = self._plan.key, address, payloads.on_cpu(item)
            self._sends.append(rpc.rpc_async(worker, deliver, arguments))

    def _finish_sends(self) -> None:
        while self._sends:
            self._sends.pop().wait()
