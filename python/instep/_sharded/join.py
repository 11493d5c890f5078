"""Under ``join()``, a rank that is out of data still owns parameters, and must update them.

It runs none of the training loop, so before each call one active rank sends it the
hyperparameters, and what has happened to the gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from instep._sharded.optimizer_traits import settings_of
from instep._sharded.sharded_grad import ShardedGrad
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards


def _as_numbers(values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.item() if t.numel() == 1 else t.cpu(), values)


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
        replaced = {} if len(active) == self._shards.world_size else self._sync(active, with_wholes)
        try:
            yield
        finally:
            self._edits.clear()
            for sharded, own in replaced.items():
                sharded.param.grad = own

    def _sync(self, active: list[int], with_wholes: bool) -> dict[ShardedParam, Any]:
        leader = active[0]
        mine = self._leader_state(with_wholes) if self._shards.rank == leader else None
        settings, edits, are_sharded, wholes = self._shards.comm.gather_objects(mine)[leader]
        has_joined = self._shards.rank not in active
        replaced = {}
        if has_joined:
            for group, theirs in zip(self._shards.outer.param_groups, settings, strict=True):
                group.update(theirs)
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
            return whole.dtype if whole.layout == torch.strided else whole.detach().cpu()

        return (
            _as_numbers([settings_of(group) for group in self._shards.outer.param_groups]),
            self._edits,
            [isinstance(sharded.param.grad, ShardedGrad) for sharded in self._shards.params],
            [form_of(_whole_of(sharded)) for sharded in self._shards.params],
        )

    def _broadcast_gradient(self, leader: int, sharded: ShardedParam, form: Any) -> Any:
        """``form`` is a dense gradient's dtype, a sparse gradient itself, or None."""
        if not isinstance(form, torch.dtype):
            return None if form is None else form.to(sharded.param.device)
        whole = sharded.new_whole(form, sharded.param.device)
        if self._shards.rank == leader and (source := _whole_of(sharded)) is not None:
            whole.copy_(source.detach())
        self._shards.comm.broadcast([[]] * leader + [[whole]])
        return whole
