"""Turns any state into a flat dict of tensors, which a checkpoint stores and a peer receives."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from instep._comm.peers import to_bytes, to_tensor

Packed = dict[str, torch.Tensor]


def pack(name: str, state: object) -> Packed:
    """Dense tensors are not copied. Those that a dict holds directly keep their keys."""
    items = state.items() if isinstance(state, Mapping) else ()
    keys = {id(value): f"{name}.{key}" for key, value in reversed(list(items))}
    tensors: Packed = {}
    seen: list[torch.Tensor] = []  # so that no id is used again

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[str, bool] | None:
            is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
            if not is_plain or value.layout != torch.strided or value.is_quantized:
                return None
            seen.append(value)
            key = keys.setdefault(id(value), f"{name}#{len(tensors)}")
            tensors[key] = value.detach()
            return key, value.is_cpu

    Pickler(file := io.BytesIO()).dump(state)
    return {**tensors, f"{name}#pickle": to_tensor(file.getvalue())}


def unpack(name: str, packed: Packed, device: torch.device | None = None) -> Any:
    """Tensors that were not on the CPU go to ``device``."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> torch.Tensor:
            key, was_on_cpu = reference
            return packed[key] if was_on_cpu else packed[key].to(device)

    return Unpickler(io.BytesIO(to_bytes(packed[f"{name}#pickle"]))).load()
