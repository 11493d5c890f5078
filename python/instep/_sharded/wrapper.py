"""The wrapper that reduces each gradient to its owners."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from instep import _C
from instep._comm import groups
from instep._comm.bootstrap import refuse_on_all_ranks
from instep._ddp.arguments import CPU_LIMITS
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import Logger
from instep._sharded.optimizer import OSS
from instep._sharded.sharded_grad import StandIn

if TYPE_CHECKING:
    from instep._ddp.adapter import Core

_MIB = 1 << 20
_LEAST_BACKLOG = 2 * _MIB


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
        backlog = max(3 * int(reduce_buffer_size), _LEAST_BACKLOG)
        self._core.sharder = Sharder(optimizers, self.process_group, backlog)
        if reduce_fp16:
            self._core.set_wire_dtype(torch.float16)

    def reduce(self) -> None:
        """Reduce now what was accumulated under ``no_sync()``. Every rank must call it."""
        self._core.update(self)
        self._core.reducer.reduce_now()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Give every rank the first rank's buffers, before it returns. Every rank must call it."""
        self._sync_buffers()

    def refresh_trainable(self) -> None:
        """Never needed: every forward notices parameters that were frozen, thawed or added."""
        self._core.update(self)

    def register_comm_hook(self, state: object, hook: Any) -> NoReturn:
        message = (
            "ShardedDataParallel takes no communication hook, since a hook needs whole buckets. "
            "Pass reduce_fp16=True, or use OSS under DistributedDataParallel."
        )
        self.logger._raise(_C.Error(message))


class Sharder:
    """Keeps the reducer told of who owns each of the module's parameters."""

    def __init__(self, optimizers: list[OSS], group: dist.ProcessGroup, backlog: int) -> None:
        # An optimizer that is shared out among other ranks needs whole gradients from these.
        self.optimizers = [
            oss for oss in optimizers if oss.world_size > 1 and groups.are_alike(oss.group, group)
        ]
        self.params: set[torch.Tensor] = set()
        self._given = optimizers
        self._backlog = backlog
        self._seen: tuple[Any, ...] = ()

    def on_group(self, group: dist.ProcessGroup) -> Sharder:
        return Sharder(self._given, group, self._backlog)

    def update(self, core: Core, has_new_params: bool) -> None:
        digests = [oss._line.digest for oss in self.optimizers]
        if core.reducer.is_stepping():
            return
        if not has_new_params and self._seen == (core.reducer.model_digest(), digests):
            return
        names = core.tracker.names()
        shardings = {}
        for oss in self.optimizers:
            oss.refresh_trainable()
            for index, member in enumerate(oss._members):
                if id(member.param) in names and member.param.requires_grad:
                    member.name = names[id(member.param)]
                    if member.stand_in is None:
                        member.stand_in = StandIn.of(member, index, oss)
                    shardings[member.param] = member.stand_in.shard, member.stand_in
        self.params = set(shardings)
        if self.optimizers:
            by_param = [shardings.get(param) for param in core.tracker.params]
            core.reducer.set_shardings(by_param, self._backlog)
        core.reducer.set_setting("sharded_optimizer", f"partitions {', '.join(digests) or 'none'}")
        self._seen = core.reducer.model_digest(), digests


def _checked(given: object, module: nn.Module) -> list[OSS]:
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    owners: dict[torch.Tensor, int] = {}
    for number, oss in enumerate(optimizers):
        if not isinstance(oss, OSS):
            raise TypeError(
                "sharded_optimizer must be an instep.OSS or a list of them, not "
                f"{type(oss).__name__}."
            )
        for member in oss._members:
            if (first := owners.setdefault(member.param, number)) != number:
                names = (name for name, p in module.named_parameters() if p is member.param)
                raise ValueError(
                    f"{next(names, member.name)} belongs to optimizers {first} and {number}, but "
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
