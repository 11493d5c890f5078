"""One rank's share of a sharded optimizer's parameters and state."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist

from instep._logger import Logger
from instep._sharded.optimizer_traits import Factory, is_elementwise, settings_of
from instep._sharded.overlaps import overlapping_sets, refuse_overlaps
from instep._sharded.partition import Partitioner, ShardRange, Size
from instep._sharded.protocol import OptimizerProtocol
from instep._sharded.sharded_param import ShardedParam, memory_order


class OuterOptimizer(Protocol):
    """The public attributes of ``OSS``, which users may replace. ``optim`` updates the shards."""

    defaults: dict[str, Any]
    optim: torch.optim.Optimizer
    param_groups: list[dict[str, Any]]

    @property
    def state(self) -> dict[torch.Tensor, Any]: ...


class Shards:
    def __init__(
        self,
        outer: OuterOptimizer,
        factory: Factory,
        group: dist.ProcessGroup,
        broadcasts_fp16: bool,
        log: Logger,
    ) -> None:
        # Weak, so that dropping the optimizer tells the other ranks at once.
        self.outer: OuterOptimizer = weakref.proxy(outer)
        self.factory = factory
        self.rank, self.world_size = group.rank(), group.size()
        self.broadcasts_fp16 = broadcasts_fp16
        self.log = log
        self.comm = OptimizerProtocol(group, log)
        self.params: list[ShardedParam] = []
        self.has_warned = False
        self._mirrored: list[int] = []
        # Frozen parameters have no state, so they are balanced apart, in case they are unfrozen.
        self._partitioners = {trains: Partitioner(self.world_size) for trains in (True, False)}

    def add(self, groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Find owners for the groups' parameters, and return the inner optimizer's groups."""
        params = [param for group in groups for param in group["params"]]
        if self.world_size > 1:
            refuse_overlaps(self.params, params)
        may_split = is_elementwise(self.factory)

        def size_of(tied: list[torch.Tensor]) -> Size:
            if len(tied) > 1:
                return Size(sum(param.nbytes for param in tied), 1, False)
            is_dense = memory_order(tied[0]) is not None
            return Size(tied[0].numel(), tied[0].element_size(), may_split and is_dense)

        sets = [[params[index] for index in indices] for indices in overlapping_sets(params)]
        ranges: dict[torch.Tensor, tuple[ShardRange, ...]] = {}
        for trains, partitioner in self._partitioners.items():
            alike = [tied for tied in sets if any(p.requires_grad for p in tied) == trains]
            for tied, given in zip(alike, partitioner.assign([*map(size_of, alike)]), strict=True):
                for param in tied:
                    whole = (ShardRange(given[0].owner, 0, param.numel()),)
                    ranges[param] = given if len(tied) == 1 else whole
        inner = []
        for group in groups:
            first = len(self.params)
            for place, param in enumerate(group["params"]):
                name = group["param_names"][place] if "param_names" in group else None
                name = name or f"parameter {len(self.params)}"
                self.params.append(ShardedParam(param, name, ranges[param], self.rank))
            own = [sharded.own for sharded in self.params[first:] if sharded.own is not None]
            inner.append({**settings_of(group), "params": own})
        return inner

    def adopt_settings(self) -> None:
        """After the inner optimizer has taken new groups, and filled in its defaults."""
        optim = self.outer.optim
        for group, inner in zip(self.outer.param_groups, optim.param_groups, strict=True):
            for key, value in settings_of(inner).items():
                group.setdefault(key, value)
        self.comm.describe(self.params, type(optim).__name__, self.broadcasts_fp16)

    def mirror_state(self, params: Sequence[ShardedParam]) -> None:
        """``OSS.state`` has the same keys on every rank, and this rank's shards as values."""
        outer, inner = self.outer.state, self.outer.optim.state

        def involved() -> list[int]:
            return list(map(id, [*params, *outer, *outer.values(), *inner, *inner.values()]))

        # A tensor's hash is Python code, so the loop is slow, and after one step it is in vain.
        if involved() == self._mirrored:
            return
        for sharded in params:
            outer[sharded.param] = {} if sharded.own is None else inner.get(sharded.own, {})
        self._mirrored = involved()
