"""A value that stays on the worker that computed it: a pipe's output, or what is made from one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_rpc import PyRRef
from torch.distributed import rpc
from torch.utils import _pytree as pytree

from instep._pipeline import payloads, phonies, service
from instep._pipeline.layout import Placement
from instep._pipeline.payloads import Gradients, Payload
from instep._pipeline.service import Mode


class RemoteValue:
    """``tensors`` were computed from ``leaves``, and perhaps from another remote value."""

    def __init__(
        self,
        key: str,
        placement: Placement,
        payload: Payload,
        tensors: list[Tensor],
        leaves: list[Tensor],
    ) -> None:
        self._placement = placement
        self._payload = payload
        self._tensors = tensors
        self._leaves = leaves
        # Values made from this one end their backward here, so that its own runs once.
        self._handles = payload.leaves_on(None)
        self._grad_inbox: list[Gradients] = []
        self._shared_phonies: list[Tensor] = []
        service.register(key, self)

    def fetch(self) -> Payload:
        return self._payload

    def derive(
        self, key: str, what: str, function: Callable[..., Any], arguments: Payload, mode: Mode
    ) -> tuple[Any, bool]:
        """Returns the RRef that keeps the new value alive, and whether that has a gradient."""
        device = self._handles[0].device if self._handles else self._placement.device
        with service.computing(self._placement, what), mode.applied(device):
            leaves = arguments.leaves_on(device)
            own = self._payload.filled_with(self._handles)
            payload, tensors = payloads.pack(function(own, *arguments.filled_with(leaves)))
        return rpc.RRef(RemoteValue(key, self._placement, payload, tensors, leaves)), any(
            payload.need_gradients
        )

    def share(self, phony: Tensor | None) -> Any:
        """An RRef of torch's own, for other code on other workers."""
        if phony is not None:
            self._shared_phonies.append(phony)
        return rpc.RRef(phonies.unpack(self._payload, phony, self._grad_inbox))

    def dummy_root(self) -> Tensor:
        """A root whose backward reaches the phonies that ``share`` got, if nothing else does."""
        shared = list(self._shared_phonies)
        return phonies.phony(shared, lambda _: [phonies.signal() for _ in shared])

    def has_gradients(self) -> bool:
        return bool(self._grad_inbox) or any(handle.grad is not None for handle in self._handles)

    def backward(self, what: str, arrived: list[Gradients], retains: bool) -> Gradients:
        """Returns the leaves' gradients."""
        with service.computing(self._placement, f"the backward of {what}"):
            for gradients in (*arrived, *phonies.drain(self._grad_inbox)):
                payloads.run_backward(self._handles, gradients, False)
            payloads.run_backward(self._tensors, payloads.take_gradients(self._handles), retains)
            return payloads.take_gradients(self._leaves)


def call_method(name: str, value: object, args: Any, kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def compute_loss(loss: Callable[..., Any], output: object, target: object) -> Any:
    first = next((leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)), None)
    device = torch.device("cpu") if first is None else first.device
    target = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), target)
    return (loss.to(device) if isinstance(loss, nn.Module) else loss)(output, target)


def compute_remote_loss(loss: Callable[..., Any], output: Any, target: Any) -> Any:
    """The loss of an output that is in one of torch's own RRefs. It runs on the owner."""
    return compute_loss(loss, output.local_value(), value_of(target))


def value_of(item: Any) -> Any:
    return item.to_here() if isinstance(item, PyRRef) else item
