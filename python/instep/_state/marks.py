"""Cheap records of a state, from which it can be had again after its small values have changed."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from instep import _C
from instep._tensors import bytes_of, is_dense, sample, to_bytes

MOST_COPIED_ELEMENTS = 16384
_MOST_PICKLED_BYTES = 65536
_SAMPLES = 8


class ChangedError(Exception):
    """The state that was marked is gone. The message names what has changed."""


class TooLargeError(Exception):
    """A copy would cost too much to make in every step."""


class Stamp:
    """Shows a write to tensors that are too large to copy. ``tensors`` may be nested."""

    def __init__(self, tensors: object, sampled: Sequence[torch.Tensor] = ()) -> None:
        self._tensors = tensors
        self._value = _C.stamp(tensors)
        # A write through `.data` shows only in the values, which `_C.stamp` reads on the CPU alone.
        self._samples = [(t, sample(t, _SAMPLES)) for t in sampled if not t.is_cpu and is_dense(t)]

    def check(self, what: str) -> None:
        is_same = (
            torch.equal(bytes_of(sample(t, _SAMPLES)), bytes_of(was)) for t, was in self._samples
        )
        if _C.stamp(self._tensors) != self._value or not all(is_same):
            raise ChangedError(what)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_PICKLED_BYTES:
            raise TooLargeError
        return super().write(data)


def _tensor_number(number: int) -> None:
    """Stands for a tensor in a ``Copy``'s pickle."""


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]

    # Unlike persistent_id, it is not called for numbers, strings and plain containers.
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return _tensor_number, (len(self.tensors) - 1,)
        if isinstance(size := getattr(value, "nbytes", 0), int) and size > _MOST_PICKLED_BYTES:
            raise TooLargeError
        return NotImplemented


class Copy:
    """Any state, with its small tensors cloned and its large ones stamped."""

    def __init__(self, state: object, is_bounded: bool = True) -> None:
        pickler = _Pickler(file := _BoundedFile() if is_bounded else io.BytesIO(), 5)
        self._tensors = pickler.tensors = []
        pickler.dump(state)
        self._pickle = file.getvalue()
        # The same on ranks whose state is the same. It waits for no device.
        self.digest = zlib.crc32(self._pickle)
        self._stamp = None
        large = []
        self.unread = [t for t in self._tensors if not t.is_cpu or t.numel() > MOST_COPIED_ELEMENTS]
        for number, tensor in enumerate(self._tensors):
            if tensor.numel() > MOST_COPIED_ELEMENTS:
                large.append(tensor)
                continue
            self._tensors[number] = clone = tensor.detach().clone()
            if clone.is_cpu and is_dense(clone):
                self.digest = zlib.crc32(to_bytes(bytes_of(clone)), self.digest)
        if large:
            self._stamp = Stamp(large, [large[0], large[-1]])

    def check(self, what: str) -> None:
        if self._stamp is not None:
            self._stamp.check(what)

    def state(self) -> Any:
        tensors = self._tensors

        class Unpickler(pickle.Unpickler):  # of bytes that never left this process
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return tensors.__getitem__ if found is _tensor_number else found

        return Unpickler(io.BytesIO(self._pickle)).load()
