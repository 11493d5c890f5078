"""Turns any state into a flat dict of tensors, which a checkpoint stores and a peer receives."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from instep import _unpickle
from instep._tensors import bytes_of, is_dense, local, to_bytes, to_tensor

Packed = dict[str, torch.Tensor]

_PROTOCOL = 4
_COLUMNS = 509  # a prime, so that values which change places seldom stay in their column


def pack(name: str, state: object) -> Packed:
    """Dense tensors are not copied. Those that a dict holds directly keep their keys."""
    items = state.items() if isinstance(state, Mapping) else ()
    keys = {id(value): f"{name}.{key}" for key, value in reversed(list(items))}
    tensors: Packed = {}
    seen: list[torch.Tensor] = []  # so that no id is used again

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> object:
            if type(value) is set and all(type(item) is str for item in value):
                return sorted(value)  # or each process would write another order
            if not is_dense(value):
                return None
            seen.append(value)
            key = keys.setdefault(id(value), f"{name}#{len(tensors)}")
            tensors[key] = local(value).detach()
            return key, value.is_cpu

    Pickler(file := io.BytesIO(), _PROTOCOL).dump(state)
    return {**tensors, f"{name}#pickle": to_tensor(file.getvalue())}


def unpack(
    name: str,
    packed: Packed,
    device: torch.device | None = None,
    trusted: Callable[[], object] = tuple,
) -> Any:
    """A copy. Tensors that were not on the CPU go to ``device``."""
    copies: Packed = {}

    def fetch(reference: Any) -> object:
        if isinstance(reference, list):
            return set(reference)
        key, was_on_cpu = reference
        if key not in copies:
            copies[key] = packed[key].to("cpu" if was_on_cpu else device or "cpu", copy=True)
        return copies[key]

    return _unpickle.loads(to_bytes(packed[f"{name}#pickle"]), trusted, fetch)


def part_of(key: str) -> str:
    """The ``name`` under which it was packed."""
    words = key.partition("#")[0].split(".")
    return ".".join(words[: 2 if words[0] == "stateful" else 1])


def digest(tensor: torch.Tensor) -> str:
    """Tells tensors apart in one pass at the speed of memory, on their own device."""
    data = bytes_of(tensor)
    whole = len(data) - len(data) % (8 * _COLUMNS)
    summary = hashlib.blake2b(f"{tensor.dtype}{tuple(tensor.shape)}".encode(), digest_size=8)
    if whole:
        rows = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        summary.update(to_bytes(rows.view(torch.int64).view(-1, _COLUMNS).sum(0).cpu()))
    summary.update(to_bytes(data[whole:].cpu()))
    return summary.hexdigest()
