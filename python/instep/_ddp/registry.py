"""This process's wrappers and sharded optimizers, for features that look at them from outside."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from instep._ddp.wrapper import DistributedDataParallel
    from instep._sharded.optimizer import OSS

alive: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
total = 0
optimizers: weakref.WeakSet[OSS] = weakref.WeakSet()
_made_on: collections.Counter[tuple[int, ...]] = collections.Counter()


def count(wrapper: DistributedDataParallel) -> None:
    global total
    alive.add(wrapper)
    total += 1


def count_optimizer(optimizer: OSS) -> int:
    """Returns a number that it has on every rank of its group."""
    optimizers.add(optimizer)
    ranks = tuple(dist.get_process_group_ranks(optimizer.group))
    _made_on[ranks] += 1
    return _made_on[ranks]
