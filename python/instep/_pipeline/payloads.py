"""Tensors on their way somewhere, and batches cut into micro-batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Gradients = list[Tensor | None]
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


class Payload(NamedTuple):
    """A nest of tuples, lists and dicts. Its tensors are detached, or RPC would record them."""

    skeleton: Any
    tensors: list[Tensor]
    need_gradients: list[bool]

    def filled_with(self, tensors: Sequence[Tensor]) -> Any:
        return pytree.tree_map_only(_Slot, lambda slot: tensors[slot.index], self.skeleton)

    def leaves_on(self, device: torch.device | None) -> list[Tensor]:
        """None leaves them where they are."""
        pairs = zip(self.tensors, self.need_gradients, strict=True)
        return [tensor.detach().to(device=device).requires_grad_(needs) for tensor, needs in pairs]


def pack(value: object) -> tuple[Payload, list[Tensor]]:
    """Also returns the tensors themselves, with their history."""
    tensors: list[Tensor] = []

    def replace(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            return _Slot(len(tensors) - 1)
        fields = getattr(leaf, "__dict__", {})
        if any(isinstance(field, Tensor) for field in pytree.tree_leaves(fields)):
            raise TypeError(
                f"the tensors inside a {type(leaf).__name__} would lose their gradients. Put them "
                "in a tuple, a list or a dict."
            )
        return leaf

    skeleton = pytree.tree_map(replace, value)
    needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
    return Payload(skeleton, [tensor.detach() for tensor in tensors], needs), tensors


def on_cpu(value: _T) -> _T:
    """Between workers everything travels this way, so RPC needs no device maps."""
    moved: _T = pytree.tree_map_only(Tensor, Tensor.cpu, value)
    return moved


def count_chunks(batch: Payload, chunks: int) -> int:
    """How many micro-batches ``split`` makes. As with ``torch.chunk``, there may be fewer."""
    if not batch.tensors:
        raise TypeError("a pipeline's input must hold a tensor.")
    if chunks == 1:
        return 1
    shapes = [list(tensor.shape) for tensor in batch.tensors]
    if not shapes[0] or any(shape[:1] != shapes[0][:1] for shape in shapes):
        raise ValueError(
            "the input is split along its first dimension, which all its tensors must have and "
            f"share. Their shapes are {', '.join(map(str, shapes))}."
        )
    return len(torch.empty(shapes[0][0], 0).chunk(chunks)) if shapes[0][0] else 1


def split(batch: Payload, chunks: int, count: int) -> list[Payload]:
    if count == 1:
        return [batch]
    pieces = [tensor.chunk(chunks) for tensor in batch.tensors]
    return [batch._replace(tensors=list(row)) for row in zip(*pieces, strict=True)]


def join(parts: Sequence[Payload]) -> Payload:
    if len(parts) == 1:
        return parts[0]
    columns = list(zip(*(part.tensors for part in parts), strict=True))
    if any(tensor.dim() == 0 for column in columns for tensor in column):
        raise ValueError(
            "micro-batches are joined along their first dimension, and this result has none. "
            "Compute a loss with DistributedLoss, outside the pipeline."
        )
    needs = [any(column) for column in zip(*(part.need_gradients for part in parts), strict=True)]
    return Payload(parts[0].skeleton, [torch.cat(column) for column in columns], needs)


def shapes_of(parts: Sequence[Payload]) -> list[list[torch.Size]]:
    """For each tensor, in each micro-batch."""
    return [[t.shape for t in column] for column in zip(*(p.tensors for p in parts), strict=True)]


def split_gradients(
    whole: Gradients, shapes: list[list[torch.Size]], count: int
) -> list[Gradients]:
    if count == 1:
        return [whole]
    columns = [
        [None] * count if gradient is None else gradient.split([shape[0] for shape in column])
        for gradient, column in zip(whole, shapes, strict=True)
    ]
    return [[column[chunk] for column in columns] for chunk in range(count)]


def join_gradients(parts: Sequence[Gradients], shapes: list[list[torch.Size]]) -> Gradients:
    def joined(pieces: Gradients, column: list[torch.Size]) -> Tensor | None:
        like = next((piece for piece in pieces if piece is not None), None)
        if like is None or len(pieces) == 1:
            return like
        pairs = zip(pieces, column, strict=True)
        return torch.cat([like.new_zeros(shape) if g is None else g for g, shape in pairs])

    return [joined([part[i] for part in parts], column) for i, column in enumerate(shapes)]


def run_backward(tensors: Sequence[Tensor], gradients: Gradients, retain_graph: bool) -> None:
    pairs = [
        (tensor, gradient.to(tensor.device))
        for tensor, gradient in zip(tensors, gradients, strict=True)
        if gradient is not None and tensor.requires_grad
    ]
    if pairs:
        roots, given = zip(*pairs, strict=True)
        torch.autograd.backward(roots, given, retain_graph)


def take_gradients(leaves: Sequence[Tensor]) -> Gradients:
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients
