"""Turns the ranks' pieces of the state into torch's ordinary format."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from instep._sharded.scattered import Scattered
from instep._sharded.sharded_param import Member
from instep._sharded.update import broadcast_pieces

if TYPE_CHECKING:
    from instep._sharded.optimizer import OSS

State = dict[torch.Tensor, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class _Blank:
    """Stands for a tensor that is too large to travel in an outline."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.layout == torch.strided


def _own_state(oss: OSS, member: Member) -> dict[str, Any]:
    return {} if member.own is None else oss.optim.state.get(member.own, {})


def _outlines(oss: OSS) -> dict[int, dict[str, Any]]:
    """Collective. The state of each parameter that has any, with blanks for its large tensors."""

    def outline(member: Member, tensor: torch.Tensor) -> Any:
        if not _is_large(tensor):
            return tensor.detach().to("cpu", copy=True)
        return _Blank(tuple((member.param if member.is_split else tensor).shape), tensor.dtype)

    mine = {
        index: tree_map_only(torch.Tensor, functools.partial(outline, member), dict(state))
        for index, member in enumerate(oss._members)
        if member.pieces[0].owner == oss.rank and (state := _own_state(oss, member))
    }
    merged = {index: state for theirs in oss._line.gather(mine) for index, state in theirs.items()}
    return dict(sorted(merged.items()))


def _fill(oss: OSS, make: Any) -> State:
    """Collective. Fills in each blank with ``make(member, blank, this rank's piece or None)``."""

    def fill(member: Member, key: str, outline: Any) -> Any:
        pieces = filter(_is_large, tree_leaves(_own_state(oss, member).get(key)))
        return tree_map_only(_Blank, lambda blank: make(member, blank, next(pieces, None)), outline)

    outlines = [(oss._members[index], outline) for index, outline in _outlines(oss).items()]
    return {m.param: {k: fill(m, k, v) for k, v in outline.items()} for m, outline in outlines}


def gather(oss: OSS, _: Any, recipient: int = -1) -> State | None:
    """Collective. One tensor at a time, on the CPU. A recipient of -1 is every rank."""
    receives = recipient in (-1, oss.rank)

    def fetch(member: Member, blank: _Blank, mine: torch.Tensor | None) -> torch.Tensor | None:
        if member.is_split:
            whole = member.new_whole(blank.dtype, "cpu")
        else:
            whole = torch.empty(blank.shape, dtype=blank.dtype)
        if mine is not None:
            member.mine_of(whole).copy_(mine.detach())
        broadcast_pieces(oss, [(member, [member.cut(whole, piece) for piece in member.pieces])])
        return whole if receives else None

    state = _fill(oss, fetch)
    return state if receives else None


def scatter(oss: OSS, _: Any) -> State:
    """Collective. The same, but each tensor only tells where its pieces lie."""
    return _fill(oss, lambda m, blank, mine: Scattered.of(m, blank.shape, blank.dtype, mine))
