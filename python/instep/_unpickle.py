"""Unpickling that runs no code of the sender's choice."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import _weights_only_unpickler as weights_only

_NUMPY = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
_PLAIN_DATA = {
    *(f"builtins.{n}" for n in ("bool", "int", "float", "str", "list", "dict", "tuple", "slice")),
    *(f"builtins.{n}" for n in ("range", "frozenset")),
    *(f"collections.{n}" for n in ("defaultdict", "deque")),
    *(f"datetime.{n}" for n in ("date", "datetime", "timedelta", "timezone")),
    *(f"numpy.{core}.{n}" for core in ("core", "_core") for n in _NUMPY),
    "numpy.dtype",
    "numpy.ndarray",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}
_OPCODES: Any = pickle._Unpickler.dispatch
_NAMED = type | types.FunctionType | types.BuiltinFunctionType


def loads(
    data: bytes,
    trusted: Callable[[], object] = tuple,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Allows what ``torch.load(weights_only=True)`` does, plain data, and what ``trusted()`` holds.

    Raises ``pickle.UnpicklingError`` for anything else.
    """
    return _load(io.BytesIO(data), trusted, persistent_load)


def _load(
    file: io.BytesIO, trusted: Callable[[], object], persistent_load: Callable[[Any], Any] | None
) -> Any:
    unpickler = _Unpickler(file)
    unpickler.trusted = functools.cache(lambda: _globals_in(trusted()))
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    return unpickler.load()


# The pure Python one, since only there can an opcode be refused.
class _Unpickler(pickle._Unpickler):
    trusted: Callable[[], dict[str, Any]]
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _PLAIN_DATA:
            return getattr(importlib.import_module(module), name)
        if path == "torch.storage._load_from_bytes":  # torch's own unpickles freely
            return _storage_in
        torchs: Any = weights_only
        for table in (torchs._get_allowed_globals, torchs._get_user_allowed_globals, self.trusted):
            if path in (allowed := table()):
                return allowed[path]
        raise pickle.UnpicklingError(
            f"it names {path}, which the live objects do not hold. If you trust its source, "
            "allow that with torch.serialization.add_safe_globals()."
        )

    def _build(self) -> None:
        if isinstance(self.stack[-2], _NAMED):
            raise pickle.UnpicklingError("it changes a class or a function.")
        _OPCODES[pickle.BUILD[0]](self)

    dispatch = _OPCODES | {pickle.BUILD[0]: _build}


def _storage_in(data: bytes) -> Any:
    """A pickled storage is in ``torch.save``'s old format, which newer torches do not load safely.

    That is five pickles, of which the fourth describes the storage, then its length and its bytes.
    """
    file = io.BytesIO(data)
    pickles = [_load(file, tuple, lambda described: described) for _ in range(5)]
    _, kind, _, location, *_ = pickles[3]
    values = torch.UntypedStorage.from_buffer(file.read()[8:], dtype=torch.uint8)
    dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
    placed = torch.serialization.default_restore_location(values, location)
    return torch.storage.TypedStorage(wrap_storage=placed, dtype=dtype, _internal=True)


def _globals_in(value: object) -> dict[str, Any]:
    """The classes and functions that a pickle of it names, less Python's own, such as getattr."""
    found = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, _NAMED) and item.__module__ not in ("builtins", "_operator"):
                found[f"{item.__module__}.{item.__qualname__}"] = item
            return 0 if isinstance(item, torch.Tensor) else None

    Finder(types.SimpleNamespace(write=bool), protocol=5, buffer_callback=lambda _: None).dump(
        value
    )
    return found
