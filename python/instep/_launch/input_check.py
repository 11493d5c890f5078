"""Warns when all ranks give a wrapper the same inputs in its first steps of training.

A warm-up is no mistake. So only a forward that follows an update counts, and the inputs must change
from one to the next.

Each rank leaves its digests in the store and waits for nobody. The last to do so warns. After that,
a forward pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from instep._comm.store_comparison import StoreComparison
from instep._ddp.adapter import ReducerAdapter
from instep._logger import record
from instep._tensors import to_bytes

FORWARDS = 5
_MOST_CALLS = 1000  # to wait for that many updates
_MOST_ELEMENTS = 1 << 20  # of one tensor
_SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)
_MESSAGE = f"""\
all ranks gave the model the same inputs in {FORWARDS} steps of training in a row, so they repeat
each other's work. Give each rank its own part of the data, as DistributedSampler does, and its own
seed for random inputs."""


class InputCheck:
    def __init__(self, adapter: ReducerAdapter) -> None:
        self._adapter = weakref.proxy(adapter)
        self._optimizer_steps = _optimizer_steps()
        self._calls = 0
        self._version: int | None = None  # of the parameters, at the last call
        self._digests: list[Any] = []  # by forward
        # Copies on their way from a device, each with the event that marks its arrival.
        self._pending: list[tuple[Any, torch.Tensor, torch.Event]] = []

    def __call__(self, inputs: object) -> None:
        device = self._adapter.wrapper().device
        is_capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)
        if is_capturing() or torch._C._len_torch_dispatch_stack():
            return
        self._calls += 1
        if len(self._digests) < FORWARDS and self._has_been_updated():
            leaves = tree_leaves(inputs)
            tensors = [leaf for leaf in leaves if not isinstance(leaf, _SCALARS)]
            if not tensors or not all(map(_is_readable, tensors)):
                self._adapter.on_inputs = None  # whatever cannot be read may differ
                return
            shapes = repr([getattr(leaf, "shape", leaf) for leaf in leaves])
            self._digests.append(hashlib.sha256(shapes.encode()))
            for tensor in tensors:
                self._take(tensor)
        if len(self._digests) == FORWARDS and all(event.query() for *_, event in self._pending):
            self._compare()
        elif self._calls > _MOST_CALLS and len(self._digests) < FORWARDS:
            self._adapter.on_inputs = None

    def _has_been_updated(self) -> bool:
        before = self._version
        # A fused optimizer leaves the parameters' versions alone.
        versions = (param._version for param in self._adapter.tracker.params)
        self._version = self._optimizer_steps.count + sum(versions)
        return before not in (None, self._version)

    def _take(self, tensor: torch.Tensor) -> None:
        sample = tensor.detach()
        while sample.numel() > _MOST_ELEMENTS:
            widest = sample.shape.index(max(sample.shape))
            sample = sample[(slice(None),) * widest + (slice(None, None, 2),)]
        if sample.is_cpu:
            self._digests[-1].update(to_bytes(sample.contiguous()))
        else:
            copy = sample.contiguous().to("cpu", non_blocking=True)
            event = torch.accelerator.current_stream(sample.device).record_event()
            self._pending.append((self._digests[-1], copy, event))

    def _compare(self) -> None:
        adapter: Any = self._adapter
        if (store := adapter.bootstrap.store) is None:
            return  # with init_sync=False, until the first step
        adapter.on_inputs = None
        for digest, copy, _ in self._pending:
            digest.update(to_bytes(copy.contiguous()))
        digests = [digest.hexdigest() for digest in self._digests]
        size = adapter.wrapper().process_group.size()
        comparison = StoreComparison(store, "inputs", size)
        with contextlib.suppress(RuntimeError):  # the store may have ended with its rank
            are_all_same = comparison.report(digests, _differing)
            if are_all_same and size > 1 and len(set(digests)) == FORWARDS:
                record(adapter.log, "warning", _MESSAGE, {"cause": "same_inputs"})
            comparison.leave()


def _differing(mine: list[str], theirs: list[str]) -> list[str]:
    return [own for own, other in zip(mine, theirs, strict=True) if own != other]


class _OptimizerSteps:
    """Of all optimizers, since the first wrapper."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add_one)

    def _add_one(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


def _is_readable(value: object) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or value.is_quantized)
        and torch._C._has_storage(value)
    )
