"""Collectives that autograd can differentiate, as in ``torch.distributed.nn.functional``.

The gradient is that of the sum of all ranks' losses. Every rank of the group makes the same calls
in the same order and, if any rank's input requires grad, runs backward through each result. Inputs
are never changed. ``src`` and ``dst`` are global ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from instep._collectives import signatures, traced
from instep._collectives.eager import CheckedCall
from instep._collectives.linear_maps import Route
from instep._collectives.signatures import Call
from instep._compat.dynamo import not_compiled

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
]

_F = TypeVar("_F", bound=Callable[..., Any])
_Checked = CheckedCall | traced.TracedCall
_Op = ReduceOp | ReduceOp.RedOpType
# What every backend can add up.
_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def _traced_whole_or_not_at_all(function: _F) -> _F:
    """torch.compile may inline it in a caller, but after a graph break it runs as written."""
    del not_compiled(function)._torchdynamo_disable  # type: ignore[attr-defined]
    return function


@_traced_whole_or_not_at_all
def broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None) -> Tensor:
    """``src``'s tensor. The other ranks' tensors give the shape, and get a gradient of zero."""
    checked = _agree(Call("broadcast", [tensor], root=src), group)
    count = tensor.numel()
    sent = count if checked.rank == checked.root else 0
    route = Route("broadcast", [sent], [count], checked.root)
    return checked.run(tensor.reshape(-1)[:sent], route).view(tensor.shape)


@_traced_whole_or_not_at_all
def reduce(
    tensor: Tensor, dst: int, op: _Op = ReduceOp.SUM, group: ProcessGroup | None = None
) -> Tensor:
    """All ranks' tensors, combined by ``op``, on ``dst``.

    The other ranks get zeros, to run backward through. Gradients sent to those go nowhere.
    """
    checked = _agree(Call("reduce", [tensor], op=op, root=dst), group)
    flat, count = tensor.reshape(-1), tensor.numel()
    if _is_sum(op, flat):
        received = count if checked.rank == checked.root else 0
        result = _add_up(checked, flat, op, Route("reduce", [count], [received], checked.root))
    else:
        split = _split_evenly(count, checked.size)
        result = _to_root(checked, _combine(checked, flat, op, split), split)
    if checked.rank != checked.root:
        return _placeholder(result, tensor.shape)
    return result.view(tensor.shape)


@_traced_whole_or_not_at_all
def all_reduce(tensor: Tensor, op: _Op = ReduceOp.SUM, group: ProcessGroup | None = None) -> Tensor:
    """All ranks' tensors, combined by ``op``. Ranks that tie for MAX or MIN share the gradient."""
    checked = _agree(Call("all_reduce", [tensor], op=op), group)
    flat, count = tensor.reshape(-1), tensor.numel()
    if _is_sum(op, flat):
        return _add_up(checked, flat, op, Route("all_reduce", [count], [count])).view(tensor.shape)
    split = _split_evenly(count, checked.size)
    route = Route("all_gather", [split[checked.rank]], split)
    return checked.run(_combine(checked, flat, op, split), route).view(tensor.shape)


@_traced_whole_or_not_at_all
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: _Op = ReduceOp.SUM,
    group: ProcessGroup | None = None,
) -> Tensor:
    """On rank ``i``, all ranks' ``input_list[i]`` combined by ``op``. ``output`` gets a copy."""
    input_list = _listed(input_list)
    checked = _agree(Call("reduce_scatter", input_list, [output], op), group)
    flat, counts = _joined(input_list), [tensor.numel() for tensor in input_list]
    if _is_sum(op, flat):
        result = _add_up(checked, flat, op, Route("reduce_scatter", counts, [counts[checked.rank]]))
    else:
        result = _combine(checked, flat, op, counts)
    return _copied_to(output, result)


@_traced_whole_or_not_at_all
def all_gather(tensor: Tensor, group: ProcessGroup | None = None) -> tuple[Tensor, ...]:
    """Every rank's tensor, in rank order. Their shapes may differ."""
    checked = _agree(Call("all_gather", [tensor]), group)
    shapes = checked.gathered_shapes()
    route = Route("all_gather", [tensor.numel()], _counts(shapes))
    return _parted(checked, checked.run(tensor.reshape(-1), route), shapes)


@_traced_whole_or_not_at_all
def gather(tensor: Tensor, dst: int = 0, group: ProcessGroup | None = None) -> tuple[Tensor, ...]:
    """Every rank's tensor, in rank order, on ``dst``. Their shapes may differ.

    The other ranks get zeros, to run backward through. Gradients sent to those go nowhere.
    """
    checked = _agree(Call("gather", [tensor], root=dst), group)
    shapes = checked.gathered_shapes()
    result = _to_root(checked, tensor.reshape(-1), _counts(shapes))
    if checked.rank != checked.root:
        return tuple([_placeholder(result, shape) for shape in shapes])
    return _parted(checked, result, shapes)


@_traced_whole_or_not_at_all
def scatter(
    tensors: Sequence[Tensor] | None, src: int = 0, group: ProcessGroup | None = None
) -> Tensor:
    """On rank ``i``, ``src``'s ``tensors[i]``. Their shapes may differ.

    The other ranks pass None, or tensors that get a gradient of zero.
    """
    tensors = _listed(tensors)
    checked = _agree(Call("scatter", tensors, root=src), group)
    dtype, device, shapes = checked.scattered()
    counts = _counts(shapes)
    if not tensors:
        flat = torch.empty(0, dtype=dtype, device=device)
    elif checked.rank == checked.root:
        flat = _joined(tensors)
    else:
        flat = _joined([tensor.reshape(-1)[:0] for tensor in tensors]).to(dtype)
    sent = counts if checked.rank == checked.root else [0] * checked.size
    route = Route("all_to_all", sent, _only_root(checked, counts[checked.rank]))
    return checked.run(flat, route).view(shapes[checked.rank])


@_traced_whole_or_not_at_all
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: ProcessGroup | None = None,
) -> tuple[Tensor, ...]:
    """On rank ``i``, every rank's ``input_tensor_list[i]``. The output tensors get copies."""
    input_tensor_list = _listed(input_tensor_list)
    call = Call("all_to_all", input_tensor_list, output_tensor_list)
    checked = _agree(call, group)
    route = Route("all_to_all", *signatures.amounts(call, checked.size))
    flat = checked.run(_joined(input_tensor_list), route)
    results = _parted(checked, flat, [output.shape for output in output_tensor_list])
    for output, result in zip(output_tensor_list, results, strict=True):
        # In torch these outputs join the graph, and programs rely on it. Views cannot leave the
        # graph of an earlier call, so they stay out.
        if isinstance(checked, CheckedCall) and _can_join(output):
            output.detach_().copy_(result)
        else:
            _copied_to(output, result)
    return results


@_traced_whole_or_not_at_all
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Splits ``input``'s rows among the ranks, and returns the rows received, in rank order.

    The split sizes count rows for each rank, and are equal by default. ``output`` gets a copy.
    """
    call = Call(
        "all_to_all_single", [input], [output], None, None, input_split_sizes, output_split_sizes
    )
    checked = _agree(call, group)
    route = Route("all_to_all", *signatures.amounts(call, checked.size))
    return _copied_to(output, checked.run(input.reshape(-1), route))


@_traced_whole_or_not_at_all
def _all_gather_base(
    output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """``all_gather`` into one tensor. It is private in torch too, and used all the same."""
    checked = _agree(Call("_all_gather_base", [input_tensor], [output_tensor]), group)
    count = input_tensor.numel()
    route = Route("all_gather", [count], [count] * checked.size)
    return _copied_to(output_tensor, checked.run(input_tensor.reshape(-1), route))


def _agree(call: Call, group: ProcessGroup | None) -> _Checked:
    if torch.compiler.is_compiling() and traced.can_trace(call):
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroup):
            return traced.TracedCall(call, chosen)
    return CheckedCall(call, group)


def _listed(tensors: Any) -> Any:
    """A stack will do for a list."""
    return tensors.unbind() if isinstance(tensors, Tensor) and tensors.dim() > 0 else tensors


def _is_sum(op: _Op, flat: Tensor) -> bool:
    is_summable = flat.dtype in _SUMMABLE or flat.is_complex()
    return is_summable and signatures.name_of(op) in ("SUM", "AVG")


def _add_up(checked: _Checked, flat: Tensor, op: _Op, route: Route) -> Tensor:
    if signatures.name_of(op) == "SUM":
        return checked.run(flat, route)
    # The mean may be in range where the sum is not.
    wider = {torch.float16: torch.float32, torch.int32: torch.int64}.get(flat.dtype, flat.dtype)
    return _divided(checked.run(flat.to(wider), route), checked.size).to(flat.dtype)


def _divided(total: Tensor, size: int) -> Tensor:
    is_exact = total.is_floating_point() or total.is_complex()
    return total / size if is_exact else total.div(size, rounding_mode="trunc")


def _combine(checked: _Checked, flat: Tensor, op: _Op, split: list[int]) -> Tensor:
    """Each rank fetches all the terms of its share, and combines them as one process would.

    Autograd then knows every derivative, at ties and zeros too.
    """
    mine = split[checked.rank]
    terms = checked.run(flat, Route("all_to_all", split, [mine] * checked.size)).view(
        checked.size, mine
    )
    return _COMBINATIONS[signatures.name_of(op) or ""](terms).to(flat.dtype)


def _fold(step: Callable[[Tensor, Tensor], Tensor], terms: Tensor) -> Tensor:
    result = terms[0]
    for term in terms[1:]:
        result = step(result, term)
    return result


_COMBINATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda terms: terms.sum(0),
    "AVG": lambda terms: _divided(terms.sum(0), len(terms)),
    # Not prod(), whose gradient divides the product, and so is lost when that underflows.
    "PRODUCT": lambda terms: _fold(torch.mul, terms),
    "MIN": lambda terms: terms.amin(0),
    "MAX": lambda terms: terms.amax(0),
    "BAND": lambda terms: _fold(torch.bitwise_and, terms),
    "BOR": lambda terms: _fold(torch.bitwise_or, terms),
    "BXOR": lambda terms: _fold(torch.bitwise_xor, terms),
}


def _split_evenly(count: int, size: int) -> list[int]:
    return [(count + rank) // size for rank in range(size)]


def _only_root(checked: _Checked, count: int) -> list[int]:
    return [count if rank == checked.root else 0 for rank in range(checked.size)]


def _to_root(checked: _Checked, flat: Tensor, counts: list[int]) -> Tensor:
    received = counts if checked.rank == checked.root else [0] * checked.size
    return checked.run(
        flat, Route("all_to_all", _only_root(checked, counts[checked.rank]), received)
    )


def _placeholder(empty: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros that depend on ``empty``."""
    return _joined([empty, empty.new_zeros(math.prod(list(shape)))]).view(shape)


def _counts(shapes: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(list(shape)) for shape in shapes]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    # As rows: the gradient that cat gives an empty vector is cut off from the graph, so that a
    # rank with nothing to send would miss the second backward.
    return torch.cat([tensor.reshape(1, tensor.numel()) for tensor in tensors], 1).view(-1)


def _parted(checked: _Checked, flat: Tensor, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    parts = checked.split(flat, _counts(shapes))
    return tuple([part.view(shape) for part, shape in zip(parts, shapes, strict=True)])


def _can_join(output: Tensor) -> bool:
    return output._base is None and not (output.is_leaf and output.requires_grad)


def _copied_to(output: Tensor, result: Tensor) -> Tensor:
    result = result.view(output.shape)
    output.detach().copy_(result.detach())
    return result
