"""A checked call as two operators, for a graph that torch.compile must capture whole.

The shape of what ``agree`` returns depends on data, as far as the compiler knows. It therefore
breaks the graph and runs the call eagerly, unless it was told not to. The operators send what the
eager code sends, so ranks need not be in the same mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._library.effects import EffectType

from instep._collectives import agreement, linear_maps, signatures
from instep._collectives.linear_maps import Route
from instep._collectives.signatures import Call


def can_trace(call: Call) -> bool:
    """Whether the arguments fit the operators. If not, the eager code says what is wrong."""
    return (
        isinstance(call.inputs, (list, tuple))
        and isinstance(call.outputs, (list, tuple))
        and len(call.inputs) > 0
        and all(isinstance(tensor, torch.Tensor) for tensor in (*call.inputs, *call.outputs))
        and (call.root is None or isinstance(call.root, int))
        and (call.op is None or signatures.name_of(call.op) is not None)
        and all(
            splits is None or isinstance(splits, (list, tuple))
            for splits in (call.input_splits, call.output_splits)
        )
    )


class TracedCall:
    def __init__(self, call: Call, group: dist.ProcessGroup) -> None:
        self._call = call
        self._group = group.group_name
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._agreed = torch.ops.instep.agree(
            self._group,
            call.name,
            [tensor.detach() for tensor in call.inputs],
            [tensor.detach() for tensor in call.outputs],
            signatures.name_of(call.op),
            call.root,
            call.input_splits,
            call.output_splits,
            torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.inputs),
        )
        self.root = 0 if call.root is None else dist.get_process_group_ranks(group).index(call.root)

    def gathered_shapes(self) -> list[Sequence[int]]:
        own = self._call.inputs[0].shape
        if not own:
            return [own] * self.size
        shapes: list[Sequence[int]] = []
        for rank in range(self.size):
            rows = own[0] if rank == self.rank else self._agreed[1 + rank].item()
            torch._check(rows >= 0)
            shapes.append([rows, *own[1:]])
        return shapes

    def scattered(self) -> tuple[torch.dtype, torch.device, list[Sequence[int]]]:
        tensors = self._call.inputs
        return tensors[0].dtype, tensors[0].device, [tensor.shape for tensor in tensors]

    def run(self, flat: torch.Tensor, route: Route) -> torch.Tensor:
        result: torch.Tensor = torch.ops.instep.carry(
            flat, self._agreed[0], self._group, self._call.name, False, *route
        )
        return result

    @staticmethod
    def split(flat: torch.Tensor, counts: list[int]) -> Sequence[torch.Tensor]:
        return [part.clone() for part in flat.split_with_sizes(counts)]


def _group_named(name: Any) -> dist.ProcessGroup:
    return c10d._resolve_process_group(name)


@torch.library.custom_op("instep::agree", mutates_args=())
def _agree(
    group_name: str,
    name: str,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    op: str | None,
    root: int | None,
    input_splits: list[int] | None,
    output_splits: list[int] | None,
    wants_grad: bool,
) -> torch.Tensor:
    """The sequence number, and then each rank's number of rows if they are being gathered."""
    group = _group_named(group_name)
    call = Call(name, inputs, outputs, op and signatures.OPS[op], root, input_splits, output_splits)
    signature = signatures.signature_of(
        call, dist.get_process_group_ranks(group), group.rank(), True
    )
    agreed = agreement.agree(call, group, signature._replace(wants_grad=wants_grad))
    gathers = name in ("gather", "all_gather")
    rows = [shape[0] if gathers and shape else 0 for shape in agreed.facts]
    return torch.tensor([agreed.sequence, *rows], device="cpu")


@_agree.register_fake
def _(group_name: str, *_: object) -> torch.Tensor:
    length = torch.library.get_ctx().new_dynamic_size(min=1 + _group_named(group_name).size())
    return torch.empty(length, dtype=torch.int64, device="cpu")


@torch.library.custom_op("instep::carry", mutates_args=())
def _run(
    flat: torch.Tensor,
    sequence: torch.Tensor,
    group_name: str,
    name: str,
    is_backward: bool,
    kind: str,
    sent: list[int],
    received: list[int],
    root: int,
) -> torch.Tensor:
    group = _group_named(group_name)
    if is_backward:
        agreement.agree_on_backward(name, int(sequence), group, flat.device, True)
    return linear_maps.run(flat, Route(kind, sent, received, root), group)


@_run.register_fake
def _(flat: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return flat.new_empty(sum(Route(*arguments[4:]).received))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.group_name, ctx.name, ctx.route = inputs[2], inputs[3], Route(*inputs[5:])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    arguments = ctx.saved_tensors[0], ctx.group_name, ctx.name, True, *ctx.route.adjoint()
    return (_run(gradient, *arguments), *(None,) * 8)


_run.register_autograd(_backward, setup_context=_remember)
# So that the compiler neither drops, merges, repeats nor reorders them.
_agree.register_effect(EffectType.ORDERED)
_run.register_effect(EffectType.ORDERED)
