"""One call of a pipe as its caller runs it, and the RRef that comes of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_rpc import WorkerInfo
from torch.distributed import rpc
from torch.futures import Future

from instep import _C
from instep._pipeline import contexts, payloads, phonies, remote_value, service
from instep._pipeline.payloads import Gradients
from instep._pipeline.worker import CallPlan
from instep._pipeline.worker_set import Request, WorkerSet, method, new_key


class _PipeCall:
    """The graph keeps this alive, and this keeps the workers' records alive."""

    def __init__(self, worker_set: WorkerSet, plan: CallPlan) -> None:
        self.worker_set = worker_set
        self.plan = plan
        self.first, self.last = worker_set.placements[0].worker, worker_set.placements[-1].worker
        self.failure: tuple[type[Exception], str] | None = None
        self._is_spent = False
        self._passes = worker_set.ask_all(method(worker_set.key, "begin", plan), "the forward")

    def forward(self, batch: payloads.Payload) -> bool:
        """Returns whether the output has a gradient."""

        def request_for(worker: str) -> Request:
            return method(self.plan.key, "forward", batch if worker == self.first else None)

        return bool(self._run("the forward", request_for)[self.last])

    def backward(self, arrived: list[Gradients], retains: bool) -> Gradients | None:
        """Returns the input's gradients. If the output got none, it leaves the graph alone."""
        question = method(self.plan.output_key, "has_gradients")
        if not (arrived or self.worker_set.ask(self.last, question, "the backward")):
            return None
        if self._is_spent:
            raise _C.Error(
                "Trying to backward through the graph a second time: the pipeline has freed this "
                "call's activations. Pass retain_graph=True the first time."
            )
        self._is_spent = not retains

        def request_for(worker: str) -> Request:
            return method(self.plan.key, "backward", arrived * (worker == self.last), retains)

        gradients: Gradients = self._run("the backward", request_for)[self.first]
        return gradients

    def _run(self, what: str, request_for: Callable[[str], Request]) -> dict[str, Any]:
        try:
            return self.worker_set.ask_each(
                {w: request_for(w) for w in self.worker_set.workers}, what
            )
        except BaseException:
            self._is_spent = True
            self.worker_set.tell_all(method(self.plan.key, "abandon"))
            raise

    def phony(
        self, inputs: list[Tensor], after: list[Tensor], run: Callable[[bool], Gradients | None]
    ) -> Tensor:
        """In backward, ``run`` gives the inputs' gradients before the phonies in ``after`` run."""
        counts = len(inputs), len(after)

        def callback(retains: bool) -> Gradients:
            try:
                gradients = run(retains) or [None] * counts[0]
            except _C.Error as error:  # distributed autograd keeps only an exception's text
                self.failure = type(error), str(error)
                raise
            return [*gradients, *(phonies.signal() for _ in range(counts[1]))]

        return phonies.phony([*inputs, *after], callback)


def run(worker_set: WorkerSet, inputs: tuple[Any, ...], chunks: int, checkpoint: str) -> Result:
    batch, tensors = payloads.pack(tuple(map(remote_value.value_of, inputs)))
    count, mode = payloads.count_chunks(batch, chunks), worker_set.mode()
    checkpointed = {"always": count, "except_last": count - 1, "never": 0}[checkpoint]
    context = contexts.current()
    plan = CallPlan(
        new_key(), worker_set.placements, chunks, count, checkpointed * mode.records, mode, context
    )
    call, phony = _PipeCall(worker_set, plan), None
    grad_inbox: list[Gradients] = []
    if call.forward(batch):
        anchors = contexts.anchors_for(worker_set, context)
        phony = call.phony(
            tensors, anchors, lambda keep: call.backward(phonies.drain(grad_inbox), keep)
        )
    return Result(call, plan.output_key, phony, grad_inbox, None)


class Result(rpc.RRef):  # type: ignore[type-arg]
    """An RRef to a value on the last stage's worker.

    Using it leaves no trace in the distributed autograd context, so a copy that backward never
    reaches does no harm. Sent to another worker, it arrives as an RRef of torch's own.
    """

    def __init__(
        self,
        call: _PipeCall,
        key: str,
        phony: Tensor | None,
        grad_inbox: list[Gradients],
        keep_alive: object,
    ) -> None:
        super().__init__(None)
        self._call = call
        self._key = key
        self._phony = phony
        self._grad_inbox = grad_inbox
        self._keep_alive = keep_alive
        self._shared: dict[bool, Any] = {}

    def _ask(self, what: str, name: str, *args: object) -> Any:
        return self._call.worker_set.ask(self._call.last, method(self._key, name, *args), what)

    def _derive(self, what: str, function: Callable[..., Any], *args: object) -> Result:
        """``function(value, *args)``, computed and kept where the value is."""
        call, key, phony = self._call, new_key(), None
        payload, tensors = payloads.pack(args)
        keep_alive, has_gradient = self._ask(
            what, "derive", key, what, function, payload, call.worker_set.mode()
        )
        grad_inbox: list[Gradients] = []

        def backward(retains: bool, _: object = keep_alive) -> Gradients:
            request = method(key, "backward", what, phonies.drain(grad_inbox), retains)
            gradients: Gradients = call.worker_set.ask(call.last, request, "the backward")
            return gradients

        if has_gradient:
            phony = call.phony(tensors, [] if self._phony is None else [self._phony], backward)
        return Result(call, key, phony, grad_inbox, keep_alive)

    def to_here(self, timeout: float = -1.0) -> Any:
        """The value is there already, so here and below RPC's own timeout serves."""
        return phonies.unpack(self._ask("to_here()", "fetch"), self._phony, self._grad_inbox)

    def local_value(self) -> Any:
        if not self.is_owner():
            raise RuntimeError(f"only {self._call.last} can call local_value(). Call to_here().")
        return self.to_here()

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Backward from this scalar: into the context, or without one into the workers' .grad."""
        call, context = self._call, None if dist_autograd_ctx_id == -1 else dist_autograd_ctx_id
        if context != (own := call.plan.context):
            where = "outside any context" if own is None else f"in context {own}"
            raise ValueError(
                f"backward() was given context {context}, and the pipeline was called {where}. "
                "Do both inside one `with torch.distributed.autograd.context() as context_id:`."
            )
        call.failure = None
        with torch.enable_grad():
            root = self.to_here()
            if not isinstance(root, Tensor) or root.numel() != 1:
                what = list(root.shape) if isinstance(root, Tensor) else type(root).__name__
                raise ValueError(f"backward() needs a scalar, and this is a {what}.")
            if context is None:
                root.backward(retain_graph=retain_graph)
                return
            try:
                contexts.backward(context, root.squeeze(), retain_graph)
            except RuntimeError:
                if call.failure is not None:
                    raise call.failure[0](call.failure[1]) from None
                call.worker_set.look_for_losses("the backward")
                raise

    def owner(self) -> WorkerInfo:
        info: WorkerInfo = rpc.get_worker_info(self._call.last)
        return info

    def owner_name(self) -> str:
        return self._call.last

    def is_owner(self) -> bool:
        return service.is_here(self._call.last)

    def confirmed_by_owner(self) -> bool:
        return True

    def remote(self, timeout: float = -1.0) -> Any:
        return _Proxy(self, _same)

    def rpc_sync(self, timeout: float = -1.0) -> Any:
        return _Proxy(self, Result.to_here)

    def rpc_async(self, timeout: float = -1.0) -> Any:
        return _Proxy(self, _promised)

    def __repr__(self) -> str:
        return f"RRef(a result of {self._call.worker_set.placements[-1]})"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        records = torch.is_grad_enabled() and self._phony is not None
        if records not in self._shared:
            self._shared[records] = self._ask("an RPC", "share", self._phony if records else None)
            if records:
                contexts.note_shared(self._call.worker_set, self._key)
        return _same, (self._shared[records],)


def compute_loss(output: Result, loss: Callable[..., Any], target: object) -> Result:
    return output._derive(
        "the loss",
        functools.partial(remote_value.compute_loss, loss),
        remote_value.value_of(target),
    )


class _Proxy:
    """Calls the value's methods where it is."""

    def __init__(self, result: Result, finish: Callable[[Result], Any]) -> None:
        self._result = result
        self._finish = finish

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = functools.partial(remote_value.call_method, name)
        return lambda *args, **kwargs: self._finish(
            self._result._derive(f"{name}()", function, args, kwargs)
        )


def _same(value: object) -> object:
    return value


def _promised(result: Result) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result.to_here())
    return future
