"""The collective calls of a training step: checking and measuring gradients, and the update."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from instep import _C
from instep._logger import raise_logged, record
from instep._sharded.optimizer_traits import settings_of
from instep._sharded.sharded_grad import ShardedGrad
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards

_FP16_AT_ONCE = 1 << 23  # elements


def own_gradient(sharded: ShardedParam) -> torch.Tensor | None:
    gradient = sharded.param.grad
    if gradient is None or sharded.own_range is None:
        return None
    return gradient.value() if isinstance(gradient, ShardedGrad) else sharded.mine_of(gradient)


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


def clip_grad_norm(shards: Shards, _: Any, indices: list[int], order: float) -> float:
    """Only the norm: the caller does the scaling."""
    parts = (own_gradient(shards.params[index]) for index in indices)
    mine = norm_of([part for part in parts if part is not None], order)
    norms = shards.comm.gather(None if mine is None else shards.comm.read(mine))
    known = [norm for norm in norms if norm is not None]
    return float(torch.tensor(known, dtype=torch.float64).norm(order)) if known else 0.0


def unscale(shards: Shards, inverses: list[float], indices: list[int]) -> bool:
    """Returns whether any rank's shards are not finite."""
    alike = collections.defaultdict(list)
    for index in indices:
        gradient = shards.params[index].param.grad
        assert isinstance(gradient, ShardedGrad)
        gradient.fold_unreduced()
        alike[gradient.device, gradient.dtype].append(gradient.shard.local_shard)
    found = []
    for (device, _), parts in alike.items():
        found.append(torch.zeros(1, device=device))
        inverse = torch.full((1,), inverses[0], device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(parts, found[-1], inverse)
    return any(shards.comm.gather(any(map(shards.comm.read, found))))


def step(shards: Shards, requests: list[tuple[bool, Any]], **options: Any) -> None:
    """``requests`` has, from each active rank, whether to skip, and its ``hyperparameters``."""
    if any(skips for skips, _ in requests):
        return
    _warn_if_unequal(shards, [theirs for _, theirs in requests])
    error = None
    shards.comm.set_updating(True)
    try:
        _update_own(shards, options)
    except Exception as raised:
        error = raised
    without_gradient = _C.params_without_gradient(shards.params)
    with shards.comm.moving_tensors():
        reports = shards.comm.gather((without_gradient, "" if error is None else repr(error)))
        moved = shards.params
        if unused := set(without_gradient).intersection(*(theirs for theirs, _ in reports)):
            moved = [sharded for index, sharded in enumerate(moved) if index not in unused]
        # Even after an error, so that the replicas stay equal.
        _all_gather_params(shards, moved)
    shards.comm.set_updating(False)
    shards.mirror_state(moved)
    if error is not None:
        raise error
    if any(errors := [theirs for _, theirs in reports]):
        message = f"the optimizer raised on another rank.\n{_C.format_by_rank(errors, '  ')}"
        raise_logged(shards.log, _C.Error(message + "Only some parameters were updated."), "failed")


def hyperparameters(shards: Shards) -> list[dict[str, Any]]:
    """Those that can be compared without waiting for a device."""
    return [
        {
            k: v
            for k, v in group.items()
            if k in shards.outer.defaults and isinstance(v, int | float | tuple)
        }
        for group in shards.outer.param_groups
    ]


def _warn_if_unequal(shards: Shards, settings: list[Any]) -> None:
    if shards.has_warned or all(theirs == settings[0] for theirs in settings):
        return
    shards.has_warned = True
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
    record(shards.log, "warning", message, {"cause": "hyperparameters", "names": sorted(names)})


def _update_own(shards: Shards, options: dict[str, Any]) -> None:
    pairs = list(zip(shards.outer.param_groups, shards.outer.optim.param_groups, strict=True))
    for outer, inner in pairs:
        inner.update(settings_of(outer))
    try:
        for index in _C.lend_gradients(shards.params):
            if (gradient := own_gradient(shards.params[index])) is not None:
                shards.params[index].lend(gradient)
        if shards.broadcasts_fp16:
            _add_remainders(shards.params)
        shards.outer.optim.step(**options)
    finally:
        _C.take_back_gradients(shards.params)
    for outer, inner in pairs:
        outer.update(settings_of(inner))


@torch.no_grad()
def _add_remainders(params: list[ShardedParam]) -> None:
    for sharded in params:
        own = sharded.own
        if own is not None and sharded.remainder is not None and own.grad is not None:
            own.add_(sharded.remainder)
            sharded.remainder = None


@torch.no_grad()
def _all_gather_params(shards: Shards, params: list[ShardedParam]) -> None:
    if shards.broadcasts_fp16 and shards.world_size > 1:
        shards.comm.all_gather(params=[p for p in params if p.param.dtype != torch.float32])
        for batch in _batches([p for p in params if p.param.dtype == torch.float32]):
            _all_gather_fp16(shards, batch)
    else:
        shards.comm.all_gather(params=params)
    torch.autograd.graph.increment_version([sharded.param for sharded in params])


def _batches(params: list[ShardedParam]) -> Iterator[list[ShardedParam]]:
    ends = itertools.accumulate(sharded.param.numel() for sharded in params)
    pairs = zip(ends, params, strict=True)
    for _, batch in itertools.groupby(pairs, lambda pair: pair[0] // _FP16_AT_ONCE):
        yield [sharded for _, sharded in batch]


def _all_gather_fp16(shards: Shards, params: list[ShardedParam]) -> None:
    """Owners round too, so that replicas are equal, and carry the difference to the next step."""
    halves = [(sharded.flat.half(), sharded.ranges) for sharded in params]
    shards.comm.all_gather(halves)
    for sharded, (half, _) in zip(params, halves, strict=True):
        if (own := sharded.own_range) is not None and sharded.remainder is None:
            sharded.remainder = sharded.range_of(sharded.flat, own) - sharded.range_of(half, own)
        sharded.flat.copy_(half)
