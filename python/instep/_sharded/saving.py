"""Turns the ranks' shards of the state into torch's ordinary format."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from instep._sharded.scattered import Scattered
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards

State = dict[torch.Tensor, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class _TensorSpec:
    """Stands for a tensor that is too large to be sent with the rest of the state."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.layout == torch.strided


def _own_state(shards: Shards, sharded: ShardedParam) -> dict[str, Any]:
    return {} if sharded.own is None else shards.outer.optim.state.get(sharded.own, {})


def _gather_specs(shards: Shards) -> dict[int, dict[str, Any]]:
    """Collective. The state of each parameter that has any, with specs for its large tensors."""

    def outline(sharded: ShardedParam, tensor: torch.Tensor) -> Any:
        if not _is_large(tensor):
            return tensor.detach().to("cpu", copy=True)
        return _TensorSpec(
            tuple((sharded.param if sharded.is_split else tensor).shape), tensor.dtype
        )

    mine = {
        index: tree_map_only(torch.Tensor, functools.partial(outline, sharded), dict(state))
        for index, sharded in enumerate(shards.params)
        if sharded.ranges[0].owner == shards.rank and (state := _own_state(shards, sharded))
    }
    merged = {
        index: state
        for theirs in shards.comm.gather_objects(mine, _TensorSpec)
        for index, state in theirs.items()
    }
    return dict(sorted(merged.items()))


def _fill(shards: Shards, make: Any) -> State:
    """Collective. Replaces each spec with ``make(sharded, spec, this rank's shard or None)``."""

    def fill(sharded: ShardedParam, key: str, outline: Any) -> Any:
        own = filter(_is_large, tree_leaves(_own_state(shards, sharded).get(key)))
        return tree_map_only(
            _TensorSpec, lambda spec: make(sharded, spec, next(own, None)), outline
        )

    outlines = [(shards.params[index], outline) for index, outline in _gather_specs(shards).items()]
    return {p.param: {k: fill(p, k, v) for k, v in outline.items()} for p, outline in outlines}


def gather(shards: Shards, _: Any, recipient: int = -1) -> State | None:
    """Collective. One tensor at a time, on the CPU. A recipient of -1 is every rank."""
    receives = recipient in (-1, shards.rank)

    def fetch(
        sharded: ShardedParam, spec: _TensorSpec, mine: torch.Tensor | None
    ) -> torch.Tensor | None:
        if sharded.is_split:
            whole = sharded.new_whole(spec.dtype, "cpu")
        else:
            whole = torch.empty(spec.shape, dtype=spec.dtype)
        if mine is not None:
            sharded.mine_of(whole).copy_(mine.detach())
        shards.comm.all_gather([(sharded.flatten(whole), sharded.ranges)])
        return whole if receives else None

    with shards.comm.moving_tensors():
        state = _fill(shards, fetch)
    return state if receives else None


def scatter(shards: Shards, _: Any) -> State:
    """Collective. The same, but each tensor only tells where its shards lie."""
    return _fill(shards, lambda p, spec, mine: Scattered.of(p, spec.shape, spec.dtype, mine))
