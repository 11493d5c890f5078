"""Under ``join()``, a rank that is out of data still owns parameters, and must update them.

It runs none of the training loop, so before each call one active rank sends it the
hyperparameters, and what has happened to the gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from instep._sharded.optimizer_traits import settings_of
from instep._sharded.partition import ShardRange
from instep._sharded.sharded_grad import ShardedGrad
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards


def _as_numbers(values: Any) -> Any:
    """With Python's numbers and lists in the place of torch's and numpy's."""
    return tree_map(lambda v: v.squeeze().tolist() if hasattr(v, "squeeze") else v, values)


def _json_settings(group: dict[str, Any]) -> dict[str, Any]:
    """A joined rank keeps its own of any other setting, such as a function."""
    return {
        key: value
        for key, value in _as_numbers(settings_of(group)).items()
        if all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(value))
    }


def _like(own: Any, theirs: Any) -> Any:
    """JSON has made lists of tuples and tensors."""
    if isinstance(theirs, list) and isinstance(own, torch.Tensor):
        return own.new_tensor(theirs).view_as(own)
    return tuple(theirs) if isinstance(theirs, list) and isinstance(own, tuple) else theirs


def _whole_of(sharded: ShardedParam) -> torch.Tensor | None:
    gradient = sharded.param.grad
    return gradient.shard.unreduced if isinstance(gradient, ShardedGrad) else gradient


class JoinSync:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._edits: list[tuple[int, str, Any, Any]] = []

    def note_edit(self, index: int, name: str, args: Any, kwargs: Any) -> None:
        self._edits.append((index, name, _as_numbers(args), _as_numbers(kwargs)))

    @contextlib.contextmanager
    def synced(self, active: list[int], with_wholes: bool) -> Iterator[None]:
        """Collective. Within it, joined ranks hold what the first active rank does."""
        replaced = {}
        if len(active) < self._shards.world_size:
            with self._shards.comm.moving_tensors():
                replaced = self._sync(active, with_wholes)
        try:
            yield
        finally:
            self._edits.clear()
            for sharded, own in replaced.items():
                sharded.param.grad = own

    def _sync(self, active: list[int], with_wholes: bool) -> dict[ShardedParam, Any]:
        leader = active[0]
        mine = self._leader_state(with_wholes) if self._shards.rank == leader else None
        settings, edits, are_sharded, wholes = self._shards.comm.gather(mine)[leader]
        has_joined = self._shards.rank not in active
        replaced = {}
        if has_joined:
            for group, theirs in zip(self._shards.outer.param_groups, settings, strict=True):
                group.update({key: _like(group.get(key), value) for key, value in theirs.items()})
            # This rank made the first few itself, before it left the loop.
            for index, name, args, kwargs in edits[len(self._edits) :]:
                if (placeholder := self._shards.params[index].placeholder) is not None:
                    placeholder.edit(name, *args, **kwargs)
        for sharded, is_sharded, form in zip(self._shards.params, are_sharded, wholes, strict=True):
            whole = self._broadcast_gradient(leader, sharded, form)
            if has_joined and is_sharded and sharded.placeholder is not None:
                sharded.param.grad, sharded.placeholder.shard.unreduced = sharded.placeholder, whole
            elif has_joined:
                own = sharded.param.grad
                replaced[sharded] = None if isinstance(own, ShardedGrad) else own
                sharded.param.grad = whole
        return replaced

    def _leader_state(self, with_wholes: bool) -> tuple[Any, ...]:
        def form_of(whole: torch.Tensor | None) -> Any:
            if whole is None or not with_wholes:
                return None
            return str(whole.dtype).removeprefix("torch."), whole.is_sparse

        return (
            [_json_settings(group) for group in self._shards.outer.param_groups],
            self._edits,
            [isinstance(sharded.param.grad, ShardedGrad) for sharded in self._shards.params],
            [form_of(_whole_of(sharded)) for sharded in self._shards.params],
        )

    def _broadcast_gradient(self, leader: int, sharded: ShardedParam, form: Any) -> Any:
        """``form`` is None, or the leader's gradient's dtype and whether it is sparse."""
        if form is None:
            return None
        dtype, param = getattr(torch, form[0]), sharded.param
        if form[1]:
            whole = torch.zeros(
                param.shape, dtype=dtype, layout=torch.sparse_coo, device=param.device
            )
        else:
            whole = sharded.new_whole(dtype, param.device)
        if self._shards.rank == leader and (source := _whole_of(sharded)) is not None:
            whole.copy_(source.detach())
        self._shards.comm.all_gather([(whole, [ShardRange(leader, 0, whole.numel())])])
        return whole
