"""Arithmetic with a sharded tensor, for which each rank cuts its part from the replicated one."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import _SHARDED_OPS, ShardedTensor
from torch.distributed._shard.sharded_tensor.shard import Shard
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

from instep import _C
from instep._replicated import membership

_FUNCTIONS = ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide")
_OPERATORS = [
    f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")
]
_ARITHMETIC = {
    torch.rsub,
    *(getattr(torch, name) for name in _FUNCTIONS),
    *(getattr(torch.Tensor, name) for name in (*_FUNCTIONS, *_OPERATORS)),
}


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # a second to import, so not for us to
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(value: object) -> bool:
    return isinstance(value, ShardedTensor) or _is_dtensor(value)


def forward_to(kind: type[torch.Tensor]) -> None:
    """A ``ShardedTensor`` on the left is asked first, and knows only what is in its table."""

    def register(function: Callable[..., Any], earlier: Callable[..., Any] | None) -> None:
        def handler(types: Any, args: Any, kwargs: Any, group: Any) -> Any:
            if any(issubclass(other, kind) for other in types):
                return kind.__torch_function__(function, types, args, kwargs)
            return _refuse(function) if earlier is None else earlier(types, args, kwargs, group)

        _SHARDED_OPS[function] = handler

    for function in _ARITHMETIC:
        register(function, _SHARDED_OPS.get(function))


def _refuse(function: Callable[..., Any]) -> NoReturn:
    raise _C.Error(
        f"this use of {function.__name__} is not supported for ShardedTensor or DTensor. With a "
        "ReplicatedTensor, they can add, sub, mul and div, into a new tensor."
    )


def compute(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    replica: torch.Tensor,
    group: membership.Group,
) -> Any:
    shards = [value for value in (*args, *kwargs.values()) if is_sharded(value)]
    if function not in _ARITHMETIC or len(shards) != 1 or kwargs.get("out") is not None:
        _refuse(function)
    (sharded,) = shards

    def call(left: torch.Tensor, right: torch.Tensor) -> Any:
        """With substitutes for the sharded tensor and for the replicated one."""
        swaps = {id(sharded): left, id(replica): right}
        named = {name: swaps.get(id(value), value) for name, value in kwargs.items()}
        return function(*[swaps.get(id(value), value) for value in args], **named)

    whole = replica.as_subclass(torch.Tensor)
    if isinstance(sharded, ShardedTensor):
        _check_reach(group, membership.ranks_of(sharded._process_group))
        return _by_shard(call, sharded, whole)
    from torch.distributed.tensor import DTensor, Replicate

    mesh = sharded.device_mesh
    _check_reach(group, mesh.mesh.flatten().tolist())
    return call(
        sharded, DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    )


def _check_reach(group: membership.Group, holders: list[int]) -> None:
    if group is not None and not set(holders) <= set(membership.ranks_of(group)):
        raise membership.mismatch(membership.describe(group), _C.name_ranks(sorted(holders)))


def _by_shard(
    call: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    sharded: ShardedTensor,
    whole: torch.Tensor,
) -> ShardedTensor:
    metadata = sharded.metadata()
    size = torch.broadcast_shapes(metadata.size, whole.shape)
    added = len(size) - len(metadata.size)

    def widened(part: ShardMetadata) -> ShardMetadata:
        offsets, sizes = [0] * added + part.shard_offsets, [*size[:added], *part.shard_sizes]
        for dim, length in enumerate(metadata.size, added):
            if length == 1:  # the one shard that has the element takes all its copies
                offsets[dim], sizes[dim] = offsets[dim] * size[dim], sizes[dim] * size[dim]
        return ShardMetadata(offsets, sizes, part.placement)

    def result_for(shard: Shard) -> Shard:
        place, part = widened(shard.metadata), whole
        for dim in range(-whole.dim(), 0):
            if whole.shape[dim] != 1:
                start = min(place.shard_offsets[dim], whole.shape[dim])
                part = part.narrow(dim, start, place.shard_sizes[dim])
        return Shard(call(shard.tensor, part).expand(place.shard_sizes).contiguous(), place)

    # Ranks without a shard must arrive at the same properties.
    old = metadata.tensor_properties
    left = torch.ones([1] * len(metadata.size), dtype=old.dtype, requires_grad=old.requires_grad)
    right = torch.ones([1] * whole.dim(), dtype=whole.dtype, requires_grad=whole.requires_grad)
    sample = call(left, right)
    properties = dataclasses.replace(
        old, dtype=sample.dtype, requires_grad=sample.requires_grad, pin_memory=False
    )
    places = [widened(part) for part in metadata.shards_metadata]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [result_for(shard) for shard in sharded.local_shards()],
        dataclasses.replace(
            metadata, shards_metadata=places, size=size, tensor_properties=properties
        ),
        sharded._process_group,
        sharding_spec=_spec_for(sharded, size),
    )


def _spec_for(sharded: ShardedTensor, size: torch.Size) -> Any:
    """None has torch work one out from the shards."""
    spec, old = sharded.sharding_spec(), sharded.size()
    if isinstance(spec, ChunkShardingSpec) and isinstance(spec.dim, int):
        from_end = spec.dim % len(old) - len(old)
        if size[from_end] == old[from_end] and size != old:
            return ChunkShardingSpec(len(size) + from_end, list(spec.placements))
    return spec if size == old else None
