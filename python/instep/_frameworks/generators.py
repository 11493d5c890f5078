"""The states of a process's random number generators, as bytes that can be sent and stored."""

from __future__ import annotations

import array
import contextlib
import json
import random
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np  # both frameworks need it
import torch

from instep._state.generators import found_in, seed_one
from instep._tensors import to_bytes, to_tensor

States = dict[str, bytes]

_NUMPY_TAIL = struct.Struct("<qqd")


def under(prefix: str, states: Mapping[str, bytes]) -> States:
    return {f"{prefix}/{name}": state for name, state in states.items()}


def part(prefix: str, states: Mapping[str, bytes]) -> States:
    """What ``under`` put there."""
    prefix += "/"
    return {k.removeprefix(prefix): state for k, state in states.items() if k.startswith(prefix)}


def python_state(state: bytes) -> tuple[Any, ...]:
    words, _, gauss = state.rpartition(b" ")
    return 3, tuple(array.array("I", words)), json.loads(gauss)


def numpy_state(state: bytes) -> Any:
    if state.startswith(b"J"):
        return json.loads(state[1:])
    key = np.frombuffer(state[1 : -_NUMPY_TAIL.size], np.uint32).copy()
    return "MT19937", key, *_NUMPY_TAIL.unpack(state[-_NUMPY_TAIL.size :])


def _get(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, torch.device):
        return to_bytes(torch.get_device_module(generator).get_rng_state(generator))
    if generator is random or isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return array.array("I", words).tobytes() + b" " + json.dumps(gauss).encode()
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state()
    if isinstance(state, tuple):
        return b"T" + bytes(state[1].tobytes()) + _NUMPY_TAIL.pack(*state[2:])
    return b"J" + json.dumps(state, default=np.ndarray.tolist).encode()


def _set(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(to_tensor(state))
    elif isinstance(generator, torch.device):
        torch.get_device_module(generator).set_rng_state(to_tensor(state), generator)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(python_state(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = numpy_state(state)
    else:
        generator.set_state(numpy_state(state))


class Generators:
    """torch's, Python's and NumPy's, and those that are added."""

    def __init__(self) -> None:
        self._all: dict[str, Any] = {
            "cpu": torch.default_generator,
            "python": random,
            "numpy": np.random,
        }
        self._roots: dict[str, object] = {}

    def add_device(self, device: torch.device) -> None:
        if device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state"):
            self._all[device.type] = device

    def add_inside(self, **roots: object) -> None:
        """Those that the objects hold in their attributes. It searches the earlier ones again."""
        self._roots |= roots
        self._all |= {f".{path}": item for path, item in found_in(self._roots).items()}

    def has(self, name: str) -> bool:
        return name in self._all

    def get(self) -> States:
        return {name: _get(generator) for name, generator in self._all.items()}

    def set(self, states: Mapping[str, bytes]) -> None:
        for name, generator in self._all.items():
            if name in states:
                _set(generator, states[name])

    def seed(self, names: Mapping[str, object], number: int) -> None:
        """Gives those of the first three and the device that are named a new sequence."""
        for name, generator in self._all.items():
            if name not in names or name.startswith("."):
                continue
            if isinstance(generator, torch.device):
                torch.get_device_module(generator).manual_seed_all(number)
            else:
                seed_one(generator, number)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """What is drawn meanwhile leaves no trace."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)
