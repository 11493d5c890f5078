"""A call that ranks have agreed on, and the autograd function that carries its data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from instep._collectives import agreement, claims, wire
from instep._collectives.linear_maps import Route
from instep._collectives.signatures import Call
from instep._comm import groups
from instep._compat.dynamo import not_compiled
from instep._logger import Logger


class Deal:
    """Making one is collective."""

    @not_compiled
    def __init__(self, call: Call, group: dist.ProcessGroup | None) -> None:
        self._group = group = groups.resolve(group, Logger())
        ranks = dist.get_process_group_ranks(group)
        self.rank, self.size = group.rank(), group.size()
        self._name = call.name
        self._terms = agreement.agree(call, group, claims.claim_of(call, ranks, self.rank, False))
        self.root = 0 if call.root is None else ranks.index(call.root)

    def gathered_shapes(self) -> list[Sequence[int]]:
        return self._terms.facts

    def scattered(self) -> tuple[torch.dtype, torch.device, list[Sequence[int]]]:
        dtype, device_type, shapes = self._terms.facts[self.root]
        return getattr(torch, dtype), torch.device(device_type), shapes

    def carry(self, flat: torch.Tensor, route: Route) -> torch.Tensor:
        # If any rank needs a gradient, all must join in the backward, whatever their own input.
        must_join = self._terms.is_differentiable and not flat.requires_grad
        anchor = torch.empty(0, device="cpu", requires_grad=True) if must_join else None
        return _carry(flat, anchor, route, self._group, self._name, self._terms.ticket)

    @staticmethod
    def split(flat: torch.Tensor, counts: list[int]) -> Sequence[torch.Tensor]:
        # Autograd forbids changing the parts of an ordinary split in place. This kind is safe as
        # long as the whole is never changed, and nothing else holds it.
        return flat.unsafe_split_with_sizes(counts)


def _carry(*arguments: Any) -> torch.Tensor:
    result: torch.Tensor = _Carry.apply(*arguments)[0]  # type: ignore[no-untyped-call, unused-ignore]
    return result


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        flat: torch.Tensor,
        anchor: torch.Tensor | None,
        route: Route,
        group: dist.ProcessGroup,
        name: str,
        ticket: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.route, ctx.group, ctx.name, ctx.ticket = route, group, name, ticket
        ctx.dtype, ctx.device = flat.dtype, flat.device
        ctx.set_materialize_grads(False)
        # The gradient is anchored to this. A second backward then comes back here on all ranks,
        # and not only on those whose loss is nonlinear in the result.
        link = torch.empty(0, device="cpu")
        ctx.save_for_backward(link)
        return wire.carry(flat, route, group), link

    @staticmethod
    @not_compiled
    def backward(ctx: Any, gradient: torch.Tensor | None, _: object) -> tuple[Any, ...]:
        terms = agreement.agree_on_backward(
            ctx.name, ctx.ticket, ctx.group, ctx.device, gradient is not None
        )
        if not any(terms.facts):
            return (None,) * 6
        if gradient is None:
            gradient = torch.zeros(sum(ctx.route.received), dtype=ctx.dtype, device=ctx.device)
        link = ctx.saved_tensors[0] if torch.is_grad_enabled() else None
        name = f"the backward of {ctx.name}"
        result = _carry(
            gradient.to_dense(), link, ctx.route.adjoint(), ctx.group, name, terms.ticket
        )
        return (result, *(None,) * 5)
