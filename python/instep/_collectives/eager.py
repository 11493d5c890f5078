"""A call that ranks have agreed on, and the autograd function that carries its data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from instep._collectives import agreement, linear_maps, signatures
from instep._collectives.linear_maps import Route
from instep._collectives.signatures import Call
from instep._comm import groups
from instep._compat.dynamo import not_compiled
from instep._logger import Logger


class CheckedCall:
    """Making one is collective."""

    @not_compiled
    def __init__(self, call: Call, group: dist.ProcessGroup | None) -> None:
        self._group = group = groups.resolve(group, Logger())
        ranks = dist.get_process_group_ranks(group)
        self.rank, self.size = group.rank(), group.size()
        self._name = call.name
        self._agreed = agreement.agree(
            call, group, signatures.signature_of(call, ranks, self.rank, False)
        )
        self.root = 0 if call.root is None else ranks.index(call.root)

    def gathered_shapes(self) -> list[Sequence[int]]:
        return self._agreed.facts

    def scattered(self) -> tuple[torch.dtype, torch.device, list[Sequence[int]]]:
        dtype, device_type, shapes = self._agreed.facts[self.root]
        return getattr(torch, dtype), torch.device(device_type), shapes

    def run(self, flat: torch.Tensor, route: Route) -> torch.Tensor:
        # If any rank needs a gradient, all must join in the backward, whatever their own input.
        must_join = self._agreed.is_differentiable and not flat.requires_grad
        anchor = torch.empty(0, device="cpu", requires_grad=True) if must_join else None
        return _run(flat, anchor, route, self._group, self._name, self._agreed.sequence)

    @staticmethod
    def split(flat: torch.Tensor, counts: list[int]) -> Sequence[torch.Tensor]:
        # Autograd forbids changing the parts of an ordinary split in place. This kind is safe as
        # long as the whole is never changed, and nothing else holds it.
        return flat.unsafe_split_with_sizes(counts)


def _run(*arguments: Any) -> torch.Tensor:
    result: torch.Tensor = _Collective.apply(*arguments)[0]  # type: ignore[no-untyped-call, unused-ignore]
    return result


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        flat: torch.Tensor,
        anchor: torch.Tensor | None,
        route: Route,
        group: dist.ProcessGroup,
        name: str,
        sequence: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.route, ctx.group, ctx.name, ctx.sequence = route, group, name, sequence
        ctx.dtype, ctx.device = flat.dtype, flat.device
        ctx.set_materialize_grads(False)
        # The gradient is anchored to this. A second backward then comes back here on all ranks,
        # and not only on those whose loss is nonlinear in the result.
        phony = torch.empty(0, device="cpu")
        ctx.save_for_backward(phony)
        return linear_maps.run(flat, route, group), phony

    @staticmethod
    @not_compiled
    def backward(ctx: Any, gradient: torch.Tensor | None, _: object) -> tuple[Any, ...]:
        agreed = agreement.agree_on_backward(
            ctx.name, ctx.sequence, ctx.group, ctx.device, gradient is not None
        )
        if not any(agreed.facts):
            return (None,) * 6
        if gradient is None:
            gradient = torch.zeros(sum(ctx.route.received), dtype=ctx.dtype, device=ctx.device)
        phony = ctx.saved_tensors[0] if torch.is_grad_enabled() else None
        name = f"the backward of {ctx.name}"
        result = _run(
            gradient.to_dense(), phony, ctx.route.adjoint(), ctx.group, name, agreed.sequence
        )
        return (result, *(None,) * 5)
