"""This process's wrappers and sharded optimizers, for features that look at them from outside."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from instep._ddp.adapter import ReducerAdapter
from instep._ddp.interfaces import JoinedOptimizer, Wrapper

wrappers: weakref.WeakKeyDictionary[Wrapper, None] = weakref.WeakKeyDictionary()  # oldest first
listeners: list[Callable[[ReducerAdapter], None]] = []  # called for each new wrapper
optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, JoinedOptimizer] = (
    weakref.WeakKeyDictionary()
)
_made_on: collections.Counter[tuple[int, ...]] = collections.Counter()


def add_wrapper(wrapper: Wrapper, adapter: ReducerAdapter) -> None:
    wrappers[wrapper] = None
    for listener in listeners:
        listener(adapter)


def add_optimizer(optimizer: torch.optim.Optimizer, joined: JoinedOptimizer) -> int:
    """Returns a number that it has on every rank of its group."""
    optimizers[optimizer] = joined
    ranks = tuple(dist.get_process_group_ranks(joined.group))
    _made_on[ranks] += 1
    return _made_on[ranks]
