"""Warns when a ``DistributedSampler`` shuffles a second epoch of training as it did the first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from instep import _C
from instep._ddp import registry
from instep._launch import job
from instep._logger import Logger, record

_MESSAGE = """\
a DistributedSampler began another epoch in the same order as the last, so every epoch has the same
batches on the same ranks. Call sampler.set_epoch(epoch) before each. For evaluation, pass
shuffle=False."""


@dataclasses.dataclass
class _Pass:
    order: tuple[int, int]  # the seed and the epoch
    steps: int  # all wrappers', when it began
    is_whole: bool = False  # it ran to its end, and set_epoch has not been called since


_last_pass = WeakIdKeyDictionary()


def install() -> None:
    sampler_class: Any = DistributedSampler
    iterate, set_epoch = sampler_class.__iter__, sampler_class.set_epoch

    @functools.wraps(iterate)
    def iterate_checked(self: Any) -> Iterator[Any]:
        indices: Iterator[Any] = iterate(self)
        if not self.shuffle or _is_evaluating() or not _is_read_by_loader(sys._getframe(1)):
            return indices
        return itertools.chain(indices, _noting_the_end(_begin_pass(self)))

    @functools.wraps(set_epoch)
    def set_epoch_noted(self: Any, epoch: int) -> None:
        if (last := _last_pass.get(self)) is not None:
            last.is_whole = False
        set_epoch(self, epoch)

    sampler_class.__iter__, sampler_class.set_epoch = iterate_checked, set_epoch_noted


def _is_read_by_loader(caller: FrameType) -> bool:
    """With none but torch's code between. A subclass or another sampler may shuffle again."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(caller))
    readers = (name for name in modules if name != BatchSampler.__module__)
    return next(readers, None) == DataLoader.__module__


def _is_evaluating() -> bool:
    modules = [wrapper.module for wrapper in list(registry.wrappers)]
    is_in_eval_mode = bool(modules) and not any(module.training for module in modules)
    return is_in_eval_mode or not torch.is_grad_enabled()


def _begin_pass(sampler: Any) -> _Pass:
    """A look at the first batch is no epoch, and nor is a pass before the first ``set_epoch``."""
    last, this = (
        _last_pass.get(sampler),
        _Pass((sampler.seed, sampler.epoch), _C.steps_of_process()),
    )
    _last_pass[sampler] = this
    is_repeat = last and last.order == this.order and (last.is_whole or last.steps < this.steps)
    if is_repeat and sampler.rank == 0 and job.is_first_to("warn of set_epoch"):
        log = next((wrapper.logger for wrapper in list(registry.wrappers)), None) or Logger()
        record(log, "warning", _MESSAGE, {"cause": "set_epoch"})
    return this


def _noting_the_end(this: _Pass) -> Iterator[Any]:
    this.is_whole = True
    yield from ()
