"""What an operation's name and schemas say about whether ranks will agree on its result."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_NUMBERS = (numbers.Number, torch.SymInt, torch.SymFloat)
_ARITHMETIC = "add sub mul truediv div floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _ARITHMETIC}
_OPERATORS = {
    *_IN_PLACE_OPERATORS,
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
}
# Numbers that end up in the result, though no overload takes a tensor in their place.
_VALUES = {
    "add": (None, "alpha"),
    "sub": (None, "alpha"),
    "full_like": (1, "fill_value"),
    "new_full": (2, "fill_value"),
}
UNINITIALIZED = {"empty_like", "new_empty", "new_empty_strided", "new", "new_tensor"}


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def has_scalar_operand(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """A number that stands where a tensor could, as opposed to a dimension or a setting."""
    if name in _OPERATORS:  # arrays too, which may be anything
        return not all(isinstance(value, torch.Tensor) for value in args)
    places = _operand_places(name)
    return bool(places) and any(
        place in places and isinstance(value, _NUMBERS)
        for place, value in (*enumerate(args), *kwargs.items())
    )


def _overloads(name: str) -> list[Any]:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


@functools.cache
def _operand_places(name: str) -> frozenset[int | str | None]:
    """Positions and keywords."""
    tensors: set[int | str | None] = set(_VALUES.get(name.removesuffix("_"), ()))
    integers: set[int | str] = set()
    for overload in _overloads(name):
        arguments = overload._schema.arguments
        kinds = [str(a.type).removeprefix("Optional[").removesuffix("]") for a in arguments]
        if "Tensor" not in kinds:  # TorchScript's arithmetic on plain numbers
            continue
        for position, (argument, kind) in enumerate(zip(arguments, kinds, strict=True)):
            places = {argument.name} if argument.kwarg_only else {argument.name, position}
            if kind == "Tensor":
                tensors |= places
            elif kind in ("int", "bool", "List[int"):
                integers |= places
    return frozenset(tensors - integers)


@functools.cache
def may_be_random(name: str) -> bool:
    if name.startswith("__"):
        return False
    overloads = _overloads(name)
    # Functions with no operator of their name, such as gumbel_softmax, may call any.
    if not overloads or "dropout" in name or name.startswith("fractional_max_pool"):
        return True
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def random_state(device: torch.device, kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    """It changes if the operation draws, which dropout, for one, does only in training."""
    states = [torch.get_rng_state()]
    states += [value.get_state() for value in kwargs.values() if isinstance(value, torch.Generator)]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states
