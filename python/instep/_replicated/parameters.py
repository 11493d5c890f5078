"""Finds out that an ordinary tensor is kept in step by a wrapper, which need not know of this."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from instep import _C
from instep._ddp import registry
from instep._ddp.interfaces import Wrapper
from instep._ddp.tracker import synced_buffers, synced_params
from instep._replicated import membership


class _Switch(threading.local):
    is_on = True


class _Holdings(NamedTuple):
    fingerprint: object
    tensors: dict[int, torch.Tensor]  # weak references would stop swap_tensors


_switch = _Switch()
_holdings: weakref.WeakKeyDictionary[Wrapper, _Holdings] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replicated_parameters(enabled: bool) -> Iterator[None]:
    """Whether wrappers' parameters count as replicated in the operations that this thread runs.

    They do by default. It makes a difference only where they meet a ``ReplicatedTensor``.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}.")
    outer, _switch.is_on = _switch.is_on, enabled
    try:
        yield
    finally:
        _switch.is_on = outer


def groups_of(tensor: torch.Tensor) -> list[membership.Group]:
    """The groups of the wrappers that hold this tensor, or the one that it is a view of."""
    candidates = [t for t in (tensor, tensor._base) if t is not None and t.is_leaf]
    if not _switch.is_on or not candidates:
        return []
    return [
        membership.current(ddp._group)
        for ddp in list(registry.wrappers)
        if any(_holds(ddp, candidate) for candidate in candidates)
    ]


def _holds(ddp: Wrapper, tensor: torch.Tensor) -> bool:
    known = _holdings.get(ddp)
    if known is not None and known.tensors.get(id(tensor)) is tensor:
        return True
    shares_buffers = ddp.forward_sync_buffers and ddp._adapter.buffers.hook is None
    fingerprint = _C.fingerprint(ddp.module), shares_buffers
    if known is None or known.fingerprint != fingerprint:
        named = [*synced_params(ddp.module, ddp.parameters_to_ignore)]
        buffers = synced_buffers(ddp.module, ddp.parameters_to_ignore) if shares_buffers else []
        tensors = {id(t): t for _, t in (*named, *buffers)}
        known = _holdings[ddp] = _Holdings(fingerprint, tensors)
    return known.tensors.get(id(tensor)) is tensor
