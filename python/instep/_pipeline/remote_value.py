"""A value that stays on the worker that computed it: a pipe's output, or what is made from one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_rpc import PyRRef
from torch.distributed import rpc
from torch.utils import _pytree as pytree

from instep._pipeline import links, parcels, service
from instep._pipeline.layout import Place
from instep._pipeline.payloads import Gradients, Parcel
from instep._pipeline.service import Mode


class Held:
    """``tensors`` were computed from ``leaves``, and perhaps from another held value."""

    def __init__(
        self, key: str, place: Place, parcel: Parcel, tensors: list[Tensor], leaves: list[Tensor]
    ) -> None:
        self._place = place
        self._parcel = parcel
        self._tensors = tensors
        self._leaves = leaves
        # Values made from this one end their backward here, so that its own runs once.
        self._handles = parcel.leaves_on(None)
        self._mailbox: list[Gradients] = []
        self._shared_links: list[Tensor] = []
        service.register(key, self)

    def fetch(self) -> Parcel:
        return self._parcel

    def derive(
        self, key: str, what: str, function: Callable[..., Any], arguments: Parcel, mode: Mode
    ) -> tuple[Any, bool]:
        """Returns the RRef that keeps the new value alive, and whether that has a gradient."""
        device = self._handles[0].device if self._handles else self._place.device
        with service.computing(self._place, what), mode.applied(device):
            leaves = arguments.leaves_on(device)
            own = self._parcel.filled_with(self._handles)
            parcel, tensors = parcels.pack(function(own, *arguments.filled_with(leaves)))
        return rpc.RRef(Held(key, self._place, parcel, tensors, leaves)), any(parcel.need_gradients)

    def share(self, link: Tensor | None) -> Any:
        """An RRef of torch's own, for other code on other workers."""
        if link is not None:
            self._shared_links.append(link)
        return rpc.RRef(links.unpack(self._parcel, link, self._mailbox))

    def leash(self) -> Tensor:
        """A root whose backward reaches the links that ``share`` got, in case nothing else does."""
        shared = list(self._shared_links)
        return links.link(shared, lambda _: [links.signal() for _ in shared])

    def has_gradients(self) -> bool:
        return bool(self._mailbox) or any(handle.grad is not None for handle in self._handles)

    def backward(self, what: str, arrived: list[Gradients], retains: bool) -> Gradients:
        """Returns the leaves' gradients."""
        with service.computing(self._place, f"the backward of {what}"):
            for gradients in (*arrived, *links.drain(self._mailbox)):
                parcels.run_backward(self._handles, gradients, False)
            parcels.run_backward(self._tensors, parcels.take_gradients(self._handles), retains)
            return parcels.take_gradients(self._leaves)


def call_method(name: str, value: object, args: Any, kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def score(loss: Callable[..., Any], output: object, target: object) -> Any:
    first = next((leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)), None)
    device = torch.device("cpu") if first is None else first.device
    target = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), target)
    return (loss.to(device) if isinstance(loss, nn.Module) else loss)(output, target)


def score_elsewhere(loss: Callable[..., Any], output: Any, target: Any) -> Any:
    """The loss of an output that is in one of torch's own RRefs. It runs on the owner."""
    return score(loss, output.local_value(), value_of(target))


def value_of(item: Any) -> Any:
    return item.to_here() if isinstance(item, PyRRef) else item
