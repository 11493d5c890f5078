"""What a rank says about its call, and whether all ranks' signatures fit. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from instep import _C
from instep._logger import format_by_rank

OPS = {
    "SUM": ReduceOp.SUM,
    "AVG": ReduceOp.AVG,
    "PRODUCT": ReduceOp.PRODUCT,
    "MIN": ReduceOp.MIN,
    "MAX": ReduceOp.MAX,
    "BAND": ReduceOp.BAND,
    "BOR": ReduceOp.BOR,
    "BXOR": ReduceOp.BXOR,
}
_ROOTS = {"broadcast": "src", "scatter": "src", "reduce": "dst", "gather": "dst"}
_REDUCTIONS = ("reduce", "all_reduce", "reduce_scatter")
_ALL_TO_ALL = ("all_to_all", "all_to_all_single")


class Call(NamedTuple):
    """A public function's arguments. They are unchecked until ``signature_of`` has run."""

    name: str
    inputs: Any
    outputs: Any = ()
    op: Any = None
    root: Any = None  # a global rank
    input_splits: Any = None
    output_splits: Any = None


class Signature(NamedTuple):
    text: str  # equal on all ranks
    facts: Any = None  # what may differ, and the others need to know
    wants_grad: bool = False
    is_traced: bool = False
    problem: str = ""
    is_type_error: bool = False
    serial: int = 0


def name_of(op: object) -> str | None:
    for name, known in OPS.items():
        if op is known:  # which torch 2.11 can trace, unlike ==
            return name
    if isinstance(op, (ReduceOp, ReduceOp.RedOpType)):
        for name, known in OPS.items():
            if op == known:
                return name
    return None


def rows_by_rank(tensor: torch.Tensor, splits: Sequence[int] | None, size: int) -> list[int]:
    if splits is None or len(splits) == 0:
        return [tensor.shape[0] // size] * size
    return [int(rows) if isinstance(rows, torch.Tensor) else rows for rows in splits]


def amounts(call: Call, size: int) -> tuple[list[int], list[int]]:
    """How many elements an all-to-all sends to each rank, and how many it expects from each."""
    if call.name == "all_to_all":
        return [t.numel() for t in call.inputs], [t.numel() for t in call.outputs]
    sides = (call.inputs[0], call.input_splits), (call.outputs[0], call.output_splits)
    sent, expected = (
        [rows * math.prod(list(tensor.shape[1:])) for rows in rows_by_rank(tensor, splits, size)]
        for tensor, splits in sides
    )
    return sent, expected


def signature_of(call: Call, ranks: Sequence[int], rank: int, is_traced: bool) -> Signature:
    """Bad arguments become a signature too, so that every rank hears of them."""
    try:
        _check(call, ranks, rank)
    except (TypeError, ValueError) as error:
        return Signature(call.name, problem=str(error), is_type_error=isinstance(error, TypeError))
    inputs = call.inputs or ()
    text, facts = _describe(call, len(ranks), rank, [list(tensor.shape) for tensor in inputs])
    wants_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return Signature(text, facts, wants_grad, is_traced)


def _describe(call: Call, size: int, rank: int, shapes: list[list[int]]) -> tuple[str, Any]:
    text = call.name + (f"({name_of(call.op)})" if call.name in _REDUCTIONS else "")
    if call.name in _ROOTS:
        text += f" with {_ROOTS[call.name]}={int(call.root)}"
    dtype = str(call.inputs[0].dtype).removeprefix("torch.") if shapes else ""
    if call.name == "scatter":  # only the source need know what it scatters
        return text, [dtype, call.inputs[0].device.type, shapes] if shapes else None
    text += f" of {dtype}"
    if call.name in ("gather", "all_gather"):
        return text, shapes[0]
    if call.name == "broadcast":
        return f"{text}, {math.prod(shapes[0])} elements", None
    if call.name in _ALL_TO_ALL:
        # These add up to zero over the ranks if all amounts match, which spares sending them all.
        sent, expected = amounts(call, size)
        balance = sum(hash((rank, peer, int(n))) for peer, n in enumerate(sent))
        return text, balance - sum(hash((peer, rank, int(n))) for peer, n in enumerate(expected))
    if all(shape == shapes[0] for shape in shapes):
        return f"{text} {shapes[0]}", None
    return f"{text} {', '.join(map(str, shapes))}", None


def _check(call: Call, ranks: Sequence[int], rank: int) -> None:
    size = len(ranks)
    if call.name in _ROOTS and not (hasattr(call.root, "__index__") and call.root in ranks):
        raise ValueError(
            f"{_ROOTS[call.name]} is {call.root!r}. It must be the global rank of a member of the "
            f"group: {_C.name_ranks(sorted(ranks))}."
        )
    if call.name == "scatter" and call.root != ranks[rank]:
        if call.inputs is not None:
            _check_tensors(call.inputs, "inputs", None)
        return
    takes_list = call.name in ("scatter", "reduce_scatter", "all_to_all")
    _check_tensors(call.inputs, "inputs", size if takes_list else None)
    _check_tensors(call.outputs, "outputs", size if call.name == "all_to_all" else None)
    first = call.inputs[0]
    for tensor in (*call.inputs, *call.outputs):
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"its tensors must be alike, and it got {first.dtype} on {first.device} and "
                f"{tensor.dtype} on {tensor.device}."
            )
    if call.name in _REDUCTIONS:
        _check_op(call.op, first.dtype)
    if call.name == "reduce_scatter":
        _check_output(call.outputs[0], call.inputs[rank].numel())
    if call.name == "_all_gather_base":
        _check_output(call.outputs[0], first.numel() * size)
    if call.name == "all_to_all_single":
        _check_splits("input", first, call.input_splits, size)
        _check_splits("output", call.outputs[0], call.output_splits, size)


def _check_tensors(tensors: object, what: str, count: int | None) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"its {what} must be a list of tensors, not {type(tensors).__name__}.")
    if count is not None and len(tensors) != count:
        raise ValueError(f"it takes {count} {what}, one for each rank, and got {len(tensors)}.")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or type(tensor).__name__ in _SHARDED:
            raise TypeError(f"it takes ordinary tensors, not {type(tensor).__name__}.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise TypeError("it takes dense tensors, not sparse, nested or meta ones.")


_SHARDED = ("DTensor", "ShardedTensor")  # by name, since importing them is slow


def _check_op(op: object, dtype: torch.dtype) -> None:
    if dtype.is_complex:
        allowed = ["SUM", "AVG", "PRODUCT"]
    elif dtype.is_floating_point:
        allowed = ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    else:
        allowed = [name for name in OPS if (name, dtype) != ("AVG", torch.bool)]
    if name_of(op) not in allowed:
        raise ValueError(
            f"op is {name_of(op) or repr(getattr(op, 'op', op))}. For {dtype}, use one of "
            f"ReduceOp's {', '.join(allowed)}."
        )


def _check_output(output: torch.Tensor, count: int) -> None:
    if output.numel() != count:
        raise ValueError(f"its output is {list(output.shape)}, and must have {count} elements.")


def _check_splits(side: str, tensor: torch.Tensor, splits: Any, size: int) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"its {side} has no dimension to split.")
    rows = rows_by_rank(tensor, splits, size)
    are_counts = all(hasattr(n, "__index__") and n >= 0 for n in rows)
    if not are_counts or len(rows) != size or sum(rows) != len(tensor):
        raise ValueError(
            f"{side}_split_sizes is {splits}, which does not divide the {side}'s {len(tensor)} "
            f"rows among {size} ranks."
        )


def diagnose(signatures: Sequence[Signature], ranks: Sequence[int]) -> Exception | None:
    """What every rank raises, if anything."""
    if faulty := [
        (signature, rank)
        for signature, rank in zip(signatures, ranks, strict=True)
        if signature.problem
    ]:
        table = format_by_rank(
            [f"{c.text}: {c.problem}" for c, _ in faulty], [r for _, r in faulty]
        )
        kind = TypeError if faulty[0][0].is_type_error else ValueError
        return kind(f"a collective got bad arguments, so nothing was exchanged.\n{table}")
    texts = [signature.text for signature in signatures]
    if len(set(texts)) > 1:
        advice = (
            "Every rank must call the same collectives in the same order, with tensors that fit."
        )
        if any(text.startswith("the backward") for text in texts):
            advice = (
                "Every rank must run backward through each collective that has a gradient. A rank\n"
                "with no use for the result can add 0 * result.sum() to its loss."
            )
        return _C.DesyncError(
            "ranks made different calls, so nothing was exchanged.\n"
            f"{format_by_rank(texts, ranks)}\n{advice}"
        )
    return None


def diagnose_amounts(name: str, by_rank: Sequence[Any], ranks: Sequence[int]) -> Exception:
    lines = [
        f"  rank {ranks[i]} sends {sent[j]} elements to rank {ranks[j]}, "
        f"which expects {expected[i]}"
        for i, (sent, _) in enumerate(by_rank)
        for j, (_, expected) in enumerate(by_rank)
        if sent[j] != expected[i]
    ]
    return _C.DesyncError(
        "\n".join([f"the sizes of {name} do not match, so nothing was exchanged.", *lines[:8]])
        + "\nEach rank's outputs must have room for exactly what the others send it."
    )


def diagnose_traced(
    call: Call, signatures: Sequence[Signature], ranks: Sequence[int], root: int
) -> Exception | None:
    """A compiled graph has fixed some things before it hears from the other ranks."""
    traced = [(rank, signature) for rank, signature in enumerate(signatures) if signature.is_traced]

    def refusal(need: str, values: list[str]) -> Exception:
        return _C.DesyncError(
            f"in a graph that torch.compile captured whole, {call.name} needs {need}.\n"
            f"{format_by_rank(values, ranks)}\n"
            "Make the ranks alike, or compile without fullgraph=True."
        )

    if any(c.wants_grad for c in signatures) and not all(c.wants_grad for _, c in traced):
        values = [f"requires_grad={signature.wants_grad}" for signature in signatures]
        return refusal("an input that requires grad on all ranks or on none", values)
    if traced and call.name in ("gather", "all_gather"):
        shapes = [signature.facts for signature in signatures]
        if any((len(s), s[1:]) != (len(shapes[0]), shapes[0][1:]) for s in shapes):
            return refusal("shapes that differ in their first dimension only", [*map(str, shapes)])
    if call.name == "scatter" and any(c.facts != signatures[root].facts for _, c in traced):
        return refusal("lists like the source's on all ranks", [str(c.facts) for c in signatures])
    return None
