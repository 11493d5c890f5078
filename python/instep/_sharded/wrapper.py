"""The wrapper that reduce-scatters the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from instep import _C
from instep._comm import groups
from instep._comm.bootstrap import refuse_on_all_ranks
from instep._ddp.arguments import CPU_LIMITS
from instep._ddp.tracker import ModuleTracker
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import Logger, raise_logged
from instep._sharded.optimizer import OSS, coordinator_of
from instep._sharded.sharded_grad import ShardedGrad

_MIB = 1 << 20
_LEAST_BACKPRESSURE = 2 * _MIB


class ShardedDataParallel(DistributedDataParallel):
    """``DistributedDataParallel`` that leaves each rank only the gradients that it will use.

    ``sharded_optimizer`` is an ``OSS`` or a list of them. Any other parameter gets the whole mean.
    ``reduce_buffer_size`` is about how many elements of whole gradients backward holds at once, and
    ``reduce_fp16`` sends gradients as float16. ``auto_refresh_trainable`` and
    ``warn_on_trainable_params_changed`` are accepted and never needed.
    """

    __module__ = "instep"

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: OSS | Sequence[OSS],
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
    ) -> None:
        try:
            optimizers = _checked(sharded_optimizer, module)
            limits = _bucket_limits(reduce_buffer_size, module)
        except (TypeError, ValueError) as error:
            log = Logger()
            group = groups.resolve(process_group, log) if sync_models_at_startup else None
            refuse_on_all_ranks(error, group, log)
        super().__init__(
            module,
            init_sync=sync_models_at_startup,
            process_group=process_group,
            bucket_cap_mb_list=limits,
            forward_sync_buffers=bool(broadcast_buffers),
        )
        # Three quarters of the buffer's bytes, since one more bucket fills meanwhile.
        backpressure = max(3 * int(reduce_buffer_size), _LEAST_BACKPRESSURE)
        self._adapter.sharder = Sharder(optimizers, self.process_group, backpressure)
        if reduce_fp16:
            self._adapter.reduction.set_wire_dtype(torch.float16)

    def reduce(self) -> None:
        """Reduce now what was accumulated under ``no_sync()``. Every rank must call it."""
        self._adapter.update(self)
        self._adapter.reducer.reduce_now()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Give every rank the first rank's buffers, before it returns. Every rank must call it."""
        self._sync_buffers()

    def refresh_trainable(self) -> None:
        """Never needed: every forward notices parameters that were frozen, thawed or added."""
        self._adapter.update(self)

    def register_comm_hook(self, state: object, hook: Any) -> NoReturn:
        message = (
            "ShardedDataParallel takes no communication hook, since a hook needs whole buckets. "
            "Pass reduce_fp16=True, or use OSS under DistributedDataParallel."
        )
        raise_logged(self.logger, _C.Error(message))


class Sharder:
    """Keeps the reducer told of who owns each of the module's parameters."""

    def __init__(self, optimizers: list[OSS], group: dist.ProcessGroup, backpressure: int) -> None:
        # An optimizer that is shared out among other ranks needs whole gradients from these.
        self.optimizers = [
            coordinator_of(oss)
            for oss in optimizers
            if oss.world_size > 1 and groups.are_alike(oss.group, group)
        ]
        self.params: set[torch.Tensor] = set()
        self._given = optimizers
        self._backpressure = backpressure
        self._seen: tuple[Any, ...] = ()

    def on_group(self, group: dist.ProcessGroup) -> Sharder:
        return Sharder(self._given, group, self._backpressure)

    def update(self, reducer: _C.Reducer, tracker: ModuleTracker, has_new_params: bool) -> None:
        digests = [optimizer.shards.comm.digest for optimizer in self.optimizers]
        if reducer.is_stepping():
            return
        if not has_new_params and self._seen == (reducer.model_digest(), digests):
            return
        names = tracker.names()
        shardings = {}
        for optimizer in self.optimizers:
            optimizer.refresh()
            for index, sharded in enumerate(optimizer.shards.params):
                if id(sharded.param) in names and sharded.param.requires_grad:
                    sharded.name = names[id(sharded.param)]
                    if sharded.placeholder is None:
                        sharded.placeholder = ShardedGrad.of(index, optimizer)
                    shardings[sharded.param] = sharded.placeholder.shard, sharded.placeholder
        self.params = set(shardings)
        if self.optimizers:
            by_param = [shardings.get(param) for param in tracker.params]
            reducer.use_reduce_scatter(by_param, self._backpressure)
        reducer.set_setting("sharded_optimizer", f"partitions {', '.join(digests) or 'none'}")
        self._seen = reducer.model_digest(), digests


def _checked(given: object, module: nn.Module) -> list[OSS]:
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    owners: dict[torch.Tensor, int] = {}
    for number, oss in enumerate(optimizers):
        if not isinstance(oss, OSS):
            raise TypeError(
                "sharded_optimizer must be an instep.OSS or a list of them, not "
                f"{type(oss).__name__}."
            )
        for sharded in coordinator_of(oss).shards.params:
            if (first := owners.setdefault(sharded.param, number)) != number:
                names = (name for name, p in module.named_parameters() if p is sharded.param)
                raise ValueError(
                    f"{next(names, sharded.name)} belongs to optimizers {first} and {number}, but "
                    "its gradient can go to the owners of only one. Leave both out of "
                    "sharded_optimizer, and every rank gets the whole gradient."
                )
    return optimizers


def _bucket_limits(elements: object, module: object) -> list[float]:
    """In MiB."""
    if not isinstance(elements, int | float) or not 0 <= elements < 2**60:
        raise ValueError(f"reduce_buffer_size must be a number of elements, not {elements!r}.")
    limit = 4 * int(elements)
    if isinstance(module, nn.Module) and all(param.is_cpu for param in module.parameters()):
        limit = min(limit, CPU_LIMITS[-1])
    return [min(limit, CPU_LIMITS[0]) / _MIB, limit / _MIB]
