"""Warns when all ranks give a wrapper the same inputs in its first training forwards.

Each rank leaves one digest in the store and waits for nobody. The last to do so warns. After that,
a forward pays nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from instep._ddp.adapter import ReducerAdapter
from instep._logger import record

FORWARDS = 5
_MOST_ELEMENTS = 1 << 20  # of one tensor
_SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)
_MESSAGE = f"""\
all ranks gave the model the same inputs in each of its first {FORWARDS} forwards, so they repeat
each other's work. Give each rank its own part of the data, as DistributedSampler does, and its own
seed for random inputs."""


class InputCheck:
    def __init__(self, adapter: ReducerAdapter) -> None:
        self._adapter = weakref.proxy(adapter)
        self._forwards = 0
        self._digest = hashlib.sha256()
        # Copies on their way from a device, each with the event that marks its arrival.
        self._pending: list[tuple[torch.Tensor, torch.Event]] = []

    def __call__(self, inputs: object) -> None:
        device = self._adapter.wrapper().device
        is_capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)
        if is_capturing() or torch._C._len_torch_dispatch_stack():
            return
        if self._forwards < FORWARDS:
            leaves = tree_leaves(inputs)
            tensors = [leaf for leaf in leaves if not isinstance(leaf, _SCALARS)]
            if not tensors or not all(map(_is_readable, tensors)):
                self._adapter.on_inputs = None  # whatever cannot be read may differ
                return
            self._forwards += 1
            self._digest.update(repr([getattr(leaf, "shape", leaf) for leaf in leaves]).encode())
            for tensor in tensors:
                self._take(tensor)
        if self._forwards == FORWARDS and all(event.query() for _, event in self._pending):
            self._compare()

    def _take(self, tensor: torch.Tensor) -> None:
        sample = tensor.detach()
        while sample.numel() > _MOST_ELEMENTS:
            widest = sample.shape.index(max(sample.shape))
            sample = sample[(slice(None),) * widest + (slice(None, None, 2),)]
        if sample.is_cpu:
            self._add(sample)
        else:
            copy = sample.contiguous().to("cpu", non_blocking=True)
            event = torch.accelerator.current_stream(sample.device).record_event()
            self._pending.append((copy, event))

    def _add(self, sample: torch.Tensor) -> None:
        block = sample.contiguous()
        self._digest.update(ctypes.string_at(block.data_ptr(), block.nbytes))

    def _compare(self) -> None:
        adapter: Any = self._adapter
        if (store := adapter.bootstrap.store) is None:
            return  # with init_sync=False, until the first step
        adapter.on_inputs = None
        for copy, _ in self._pending:
            self._add(copy)
        mine, size = self._digest.hexdigest(), adapter.wrapper().process_group.size()
        with contextlib.suppress(RuntimeError):  # the store may have ended with its rank
            differs = store.compare_set("inputs", "", mine).decode() != mine
            # One number counts both the ranks and, in units of more than all, those that differ.
            different, ranks = divmod(store.add("inputs/ranks", 1 + differs * (size + 1)), size + 1)
            if ranks == size > 1 and not different:
                record(adapter.log, "warning", _MESSAGE, {"cause": "same_inputs"})
            if ranks == size:
                store.delete_key("inputs")
                store.delete_key("inputs/ranks")


def _is_readable(value: object) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or value.is_quantized)
        and torch._C._has_storage(value)
    )
