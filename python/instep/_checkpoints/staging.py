"""The copy of the state that is written while training goes on."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Collection

import torch

from instep._state.packing import Packed
from instep._tensors import local

_ALIGNMENT = 64


def stage(packed: Packed, copies: Collection[str] = ()) -> Packed:
    """On the CPU, in one mapping that goes with its last tensor. ``copies`` are that already."""
    offsets, size = {}, 0
    for key, tensor in packed.items():
        if tensor.nbytes and key not in copies:
            offsets[key] = size
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    memory = mmap.mmap(-1, size or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Page faults cost more than the copy. And a worker forked meanwhile must not keep it alive.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    staged = {}
    for key, tensor in packed.items():
        if key in offsets:
            # With a storage of its own, or torch would clone it to write it.
            flat = torch.frombuffer(
                memory, dtype=tensor.dtype, count=tensor.numel(), offset=offsets[key]
            )
            staged[key] = flat.view(tensor.shape).copy_(tensor)
        else:
            staged[key] = tensor.cpu()
    return staged


def is_finite(tensor: torch.Tensor) -> bool:
    tensor = local(tensor).detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    ends = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
    return bool(ends.min.isfinite() and ends.max.isfinite())
