"""The collective calls of a training step: checking and measuring gradients, and the update."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from instep import _C
from instep._sharded.optimizer_traits import settings_of
from instep._sharded.sharded_grad import StandIn
from instep._sharded.sharded_param import Member

if TYPE_CHECKING:
    from instep._sharded.optimizer import OSS

_HALVED_AT_ONCE = 1 << 23  # elements


def own_gradient(member: Member) -> torch.Tensor | None:
    gradient = member.param.grad
    if gradient is None or member.piece is None:
        return None
    return gradient.value() if isinstance(gradient, StandIn) else member.mine_of(gradient)


def norm_of(gradients: Sequence[torch.Tensor], order: float) -> torch.Tensor | None:
    """In at least float32, on the first one's device. None if there are no elements."""
    norms = []
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if values.numel():
            dtype = torch.promote_types(values.dtype, torch.float32)
            norms.append(torch.linalg.vector_norm(values, order, dtype=dtype))
    if not norms:
        return None
    total: torch.Tensor = torch.stack([norm.to(norms[0].device) for norm in norms]).norm(order)
    return total


def clip_grad_norm(oss: OSS, _: Any, indices: list[int], order: float) -> float:
    """Only the norm: the caller does the scaling."""
    parts = (own_gradient(oss._members[index]) for index in indices)
    mine = norm_of([part for part in parts if part is not None], order)
    norms = oss._line.gather(None if mine is None else mine.item())
    known = [norm for norm in norms if norm is not None]
    return float(torch.tensor(known, dtype=torch.float64).norm(order)) if known else 0.0


def unscale(oss: OSS, inverses: list[float], indices: list[int]) -> bool:
    """Returns whether any rank's parts are not finite."""
    alike = collections.defaultdict(list)
    for index in indices:
        gradient = oss._members[index].param.grad
        assert isinstance(gradient, StandIn)
        gradient.settle()
        alike[gradient.device, gradient.dtype].append(gradient.shard.part)
    found = []
    for (device, _), parts in alike.items():
        found.append(torch.zeros(1, device=device))
        inverse = torch.full((1,), inverses[0], device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(parts, found[-1], inverse)
    return any(oss._line.gather(any(flag.item() for flag in found)))


def step(oss: OSS, wishes: list[tuple[bool, Any]], **options: Any) -> None:
    """``wishes`` has, from each active rank, whether to skip, and its ``hyperparameters``."""
    if any(skips for skips, _ in wishes):
        return
    _warn_if_unequal(oss, [theirs for _, theirs in wishes])
    error = None
    try:
        _update_own(oss, options)
    except Exception as raised:
        error = raised
    has_gradient = bytes(member.param.grad is not None for member in oss._members)
    reports = oss._line.gather((has_gradient, "" if error is None else repr(error)))
    used = map(any, zip(*{theirs for theirs, _ in reports}, strict=True))
    moved = list(itertools.compress(oss._members, used))
    # Even after an error, so that the replicas stay equal.
    _spread(oss, moved)
    oss._mirror_state(moved)
    if error is not None:
        raise error
    if any(errors := [theirs for _, theirs in reports]):
        message = f"the optimizer raised on another rank.\n{_C.tabulate(errors, '  ')}"
        oss._log._raise(_C.Error(message + "Only some parameters were updated."), "failed")


def hyperparameters(oss: OSS) -> list[dict[str, Any]]:
    """Those that can be compared without waiting for a device."""
    return [
        {k: v for k, v in group.items() if k in oss.defaults and isinstance(v, int | float | tuple)}
        for group in oss.param_groups
    ]


def _warn_if_unequal(oss: OSS, settings: list[Any]) -> None:
    if oss._has_warned or all(theirs == settings[0] for theirs in settings):
        return
    oss._has_warned = True
    names = {
        key
        for theirs in settings
        for first, group in zip(settings[0], theirs, strict=False)
        for key in group
        if group[key] != first.get(key)
    }
    message = (
        f"ranks have different values of {', '.join(sorted(names))}, and each updates its part of "
        "the model with its own.\nStep the scheduler on every rank, from values that all share."
    )
    oss._log._receive("warning", message, {"cause": "hyperparameters", "names": sorted(names)})


def _update_own(oss: OSS, options: dict[str, Any]) -> None:
    pairs = list(zip(oss.param_groups, oss.optim.param_groups, strict=True))
    for outer, inner in pairs:
        inner.update(settings_of(outer))
    lent = []
    try:
        for member in oss._members:
            own = member.own
            if own is not None and (member.is_split or isinstance(own.grad, StandIn)):
                lent.append((own, own.grad))
                own.grad = own_gradient(member)
            if own is not None and member.remainder is not None and own.grad is not None:
                with torch.no_grad():
                    own.add_(member.remainder)
                member.remainder = None
        oss.optim.step(**options)
    finally:
        for own, gradient in lent:
            own.grad = gradient
    for outer, inner in pairs:
        outer.update(settings_of(inner))


@torch.no_grad()
def _spread(oss: OSS, members: list[Member]) -> None:
    if oss.world_size > 1:
        halved = [m for m in members if oss._is_halved and m.param.dtype == torch.float32]
        others = set(members).difference(halved)
        broadcast_pieces(oss, [(m, m.views) for m in members if m in others])
        for batch in _batches(halved):
            _spread_halved(oss, batch)
    torch.autograd.graph.increment_version([member.param for member in members])


def broadcast_pieces(oss: OSS, pieces: Sequence[tuple[Member, Sequence[torch.Tensor]]]) -> None:
    """Each member's tensors, one for each of its pieces, are overwritten with their owners'."""
    by_owner: list[list[torch.Tensor]] = [[] for _ in range(oss.world_size)]
    for member, tensors in pieces:
        for piece, tensor in zip(member.pieces, tensors, strict=True):
            by_owner[piece.owner].append(tensor)
    oss._line.broadcast(by_owner)


def _batches(members: list[Member]) -> Iterator[list[Member]]:
    ends = itertools.accumulate(member.param.numel() for member in members)
    pairs = zip(ends, members, strict=True)
    for _, batch in itertools.groupby(pairs, lambda pair: pair[0] // _HALVED_AT_ONCE):
        yield [member for _, member in batch]


def _spread_halved(oss: OSS, members: list[Member]) -> None:
    """Owners round too, so that replicas are equal, and carry the difference to the next step."""
    halves = [(member, [view.half() for view in member.views]) for member in members]
    broadcast_pieces(oss, halves)
    for member, rounded in halves:
        for piece, view, half in zip(member.pieces, member.views, rounded, strict=True):
            if piece.owner == oss.rank and member.remainder is None:
                member.remainder = view - half
            view.copy_(half)
