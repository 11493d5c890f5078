"""Two autograd functions that represent work done on another worker.

A phony, as in GPipe, is a scalar that only orders backward: its gradient carries no value. It is on
the CPU because its node waits for other threads' backward passes. On an accelerator, those would
need the device thread that the node is holding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._pipeline.payloads import Gradients, Payload

# Given whether to retain the graph, returns the gradients of the phony's inputs.
Callback = Callable[[bool], Gradients]


def signal() -> Tensor:
    return torch.zeros((), device="cpu")


def phony(inputs: Sequence[Tensor], callback: Callback) -> Tensor:
    result: Tensor = _Phony.apply(callback, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def unpack(payload: Payload, after: Tensor | None, grad_inbox: list[Gradients]) -> Any:
    """The payload's value. Its gradients go into ``grad_inbox`` before ``after``'s node runs."""
    if after is None or not any(payload.need_gradients):
        return payload.filled_with([tensor.detach() for tensor in payload.tensors])
    return payload.filled_with(_Unpacked.apply(after, payload, grad_inbox))  # type: ignore[no-untyped-call, unused-ignore]


def drain(grad_inbox: list[Gradients]) -> list[Gradients]:
    return [grad_inbox.pop(0) for _ in range(len(grad_inbox))]


class _Phony(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callback, *inputs: Tensor) -> Tensor:
        ctx.callback, ctx.devices = callback, [tensor.device for tensor in inputs]
        return signal()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a pipeline has no second derivative: leave out create_graph=True.")
        gradients = ctx.callback(torch._C._autograd._get_current_graph_task_keep_graph())
        pairs = zip(gradients, ctx.devices, strict=True)
        return None, *(None if g is None else g.to(device) for g, device in pairs)


class _Unpacked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, after: Tensor, payload: Payload, grad_inbox: list[Gradients]
    ) -> tuple[Tensor, ...]:
        ctx.grad_inbox = grad_inbox
        ctx.set_materialize_grads(False)
        tensors = tuple(tensor.detach() for tensor in payload.tensors)
        pairs = zip(tensors, payload.need_gradients, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, needs in pairs if not needs))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None, None]:
        if any(gradient is not None for gradient in gradients):
            ctx.grad_inbox.append([None if g is None else g.detach() for g in gradients])
        return signal(), None, None
