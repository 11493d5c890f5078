"""Two autograd functions that stand in for work done elsewhere.

A link is a scalar on the CPU whose gradient means only "now". Its node may wait for other threads'
backward passes, which a node on an accelerator could not: they need the thread that it would hold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._pipeline.payloads import Gradients, Parcel

# Given whether to retain the graph, returns the gradients of the link's inputs.
Callback = Callable[[bool], Gradients]


def signal() -> Tensor:
    return torch.zeros((), device="cpu")


def link(inputs: Sequence[Tensor], callback: Callback) -> Tensor:
    result: Tensor = _Link.apply(callback, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def unpack(parcel: Parcel, after: Tensor | None, mailbox: list[Gradients]) -> Any:
    """The parcel's value. In backward, its gradients go in the mailbox before the link runs."""
    if after is None or not any(parcel.need_gradients):
        return parcel.filled_with([tensor.detach() for tensor in parcel.tensors])
    return parcel.filled_with(_Unpacked.apply(after, parcel, mailbox))  # type: ignore[no-untyped-call, unused-ignore]


def drain(mailbox: list[Gradients]) -> list[Gradients]:
    return [mailbox.pop(0) for _ in range(len(mailbox))]


class _Link(torch.autograd.Function):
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
        ctx: Any, after: Tensor, parcel: Parcel, mailbox: list[Gradients]
    ) -> tuple[Tensor, ...]:
        ctx.mailbox = mailbox
        ctx.set_materialize_grads(False)
        tensors = tuple(tensor.detach() for tensor in parcel.tensors)
        pairs = zip(tensors, parcel.need_gradients, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, needs in pairs if not needs))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None, None]:
        if any(gradient is not None for gradient in gradients):
            ctx.mailbox.append([None if g is None else g.detach() for g in gradients])
        return signal(), None, None
