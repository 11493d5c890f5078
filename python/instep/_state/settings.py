"""Finds the settings in a state: its small, plain values, such as a learning rate."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import torch

_LONGEST = 64  # a longer collection is data

# Where each setting lies in a state: a dict, and the key in it.
Slots = dict[str, tuple[dict[Any, Any], Any]]


def slots_of(state: object, prefix: str = "") -> Slots:
    return dict(_walk(state, prefix))


def _walk(state: object, prefix: str) -> Iterator[tuple[str, tuple[dict[Any, Any], Any]]]:
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, dict) and value and all(isinstance(name, str) for name in value):
            if len(value) <= _LONGEST:
                yield from _walk(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for number, item in enumerate(value[:_LONGEST]):
                yield from _walk(item, f"{prefix}{key}[{number}].")
        elif _is_plain(value):
            yield f"{prefix}{key}", (state, key)  # type: ignore[misc]


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= _LONGEST and all(map(_is_plain, items))
    if isinstance(value, torch.Tensor):
        return value.dim() == 0
    return value is None or isinstance(value, numbers.Number | str)


def texts_of(slots: Slots) -> dict[str, str]:
    return {name: _text(holder[key]) for name, (holder, key) in slots.items()}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return repr(value.item() if hasattr(value, "item") else value)
