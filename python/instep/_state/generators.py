"""Random numbers that follow from a run's position, so that no state of theirs can be lost."""

from __future__ import annotations

import collections
import hashlib
import random
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

# One number each for torch on the CPU, torch on the accelerator, NumPy and Python.
Bases = Sequence[int]

_BITS = 62
_STRIDE = 0x9E3779B97F4A7C15  # odd, so that no two steps share the 32 bits that some generators use
_MOST_OBJECTS = 2000
_MOST_LISTED = 32
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.nn.Module, torch.Tensor)


def _numpy() -> Any:
    return sys.modules.get("numpy")


def found_in(roots: Mapping[str, object]) -> dict[str, Any]:
    """By path, the generators that the objects hold in their attributes, as augmentations do."""
    kinds: tuple[type, ...] = torch.Generator, random.Random
    if (module := sys.modules.get("numpy.random")) is not None:
        kinds += module.Generator, module.RandomState
    waiting, found = collections.deque(roots.items()), {}
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, item = waiting.popleft()
        if id(item) in seen or isinstance(item, (*_OPAQUE, random.SystemRandom)):
            continue
        if isinstance(item, kinds):
            found[path] = item
        elif isinstance(item, (list, tuple)) and len(item) <= _MOST_LISTED:
            waiting += ((f"{path}.{number}", inner) for number, inner in enumerate(item))
        elif isinstance(attributes := getattr(item, "__dict__", None), dict):
            waiting += ((f"{path}.{name}", inner) for name, inner in attributes.items())
        else:
            continue
        seen.add(id(item))
    return found


class Adoption:
    """The generator objects inside ``roots``, and not inside ``without``.

    They go by their paths, so one that replaces another has its base. One that is there at first
    gives its own base, and a later one gets it from its path and ``salt``.
    """

    current: ClassVar[Adoption | None] = None  # which ``seed`` covers, in this process

    def __init__(self, roots: Mapping[str, object], without: object, salt: int) -> None:
        self._roots, self._without, self._salt = roots, without, salt
        self.found = self._find()
        self._bases = {path: _draw(generator) for path, generator in self.found.items()}
        self.last: tuple[Any, ...] = ()  # the arguments of the last ``seed``

    def _find(self) -> dict[str, Any]:
        others = set(map(id, found_in({"": self._without}).values()))
        return {path: own for path, own in found_in(self._roots).items() if id(own) not in others}

    def find_again(self) -> bool:
        """Returns whether any is new."""
        before, self.found = self.found, self._find()
        for path in self.found:
            self._bases.setdefault(path, number_for(path, self._salt))
        return any(before.get(path) is not generator for path, generator in self.found.items())

    def seed(self, offset: int) -> None:
        for path, generator in self.found.items():
            seed_one(generator, self._bases[path] + offset)


def _draw(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**_BITS, (), generator=generator, device=generator.device))
    return int(generator.random() * 2**53)


def seed_one(generator: Any, number: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number % 2**64)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(number % 2**32)


def draw_bases(device: torch.device) -> list[int]:
    """Equal on ranks that the script has seeded alike."""
    cpu, accelerator = (int(torch.randint(2**_BITS, (), device=d)) for d in ("cpu", device))
    numpy = int(_numpy().random.randint(2**_BITS)) if _numpy() else cpu
    return [cpu, accelerator, numpy, random.getrandbits(_BITS)]


def bases_for(saved: Sequence[Bases], size: int) -> list[Bases]:
    """For any number of ranks. Generators that were alike stay so, and the others stay apart."""
    is_alike = [len(set(column)) == 1 for column in zip(*saved, strict=True)]
    new = (
        [b if alike else number_for(b, rank) for b, alike in zip(saved[0], is_alike, strict=True)]
        for rank in range(len(saved), size)
    )
    return [*saved[:size], *new]


def number_for(*place: object) -> int:
    """For a place in the loop that is no step."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "little")


def seed(bases: Bases, number: int, device: torch.device | None = None) -> None:
    offset = number * _STRIDE
    torch.default_generator.manual_seed((bases[0] + offset) % 2**64)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed_all((bases[1] + offset) % 2**64)
    if (numpy := _numpy()) is not None:
        numpy.random.seed((bases[2] + offset) % 2**32)
    random.seed((bases[3] + offset) % 2**64)
    if Adoption.current is not None:
        Adoption.current.seed(offset)
        Adoption.current.last = bases, number, device


def cpu_states() -> list[Any]:
    return [torch.get_rng_state(), random.getstate(), _numpy() and _numpy().random.get_state()]


def set_cpu_states(states: Sequence[Any]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    if states[2] is not None and _numpy() is not None:
        _numpy().random.set_state(states[2])
