"""Makes the random numbers of a batch follow from its place, in whichever process loads it."""

from __future__ import annotations

import contextlib
import copy
import random
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from instep._state import generators
from instep._state.generators import Adoption, Bases

_loading = threading.local()  # its `indices` are those of the batch that the thread is loading


class SeededIndices(list[int]):
    """A batch's indices. A worker unpickles them just before it loads the batch, which seeds it."""

    bases: Bases
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), self.bases, self.number)


def _arrive(indices: list[int], bases: Bases, number: int) -> list[int]:
    if get_worker_info() is not None:
        generators.seed(bases, number)
        note_loading(indices)
    return indices


def note_loading(indices: list[int]) -> None:
    _loading.indices = indices


@contextlib.contextmanager
def adopting(loader: Any, is_stream: bool, salt: int) -> Iterator[None]:
    """Meanwhile the generators of the loader's data set and ``collate_fn`` are seeded too.

    A stream's own generators decide its order, and so are left to its state.
    """
    before, Adoption.current = Adoption.current, None
    if isinstance(loader, DataLoader):
        roots = {"data": loader.dataset, "collate": loader.collate_fn}
        Adoption.current = Adoption(roots, loader.dataset if is_stream else None, salt)
        if not is_stream:
            loader._iterator = None  # persistent workers from before would not seed them
    try:
        yield
    finally:
        Adoption.current = before


@contextlib.contextmanager
def collating(loader: Any, knows_indices: bool) -> Iterator[None]:
    """Around a call that may make the loader's iterator. Without indices, it counts as a stream."""
    if Adoption.current is None or not isinstance(loader, DataLoader):
        yield
        return
    Adoption.current.find_again()  # set_epoch() may have replaced some
    users = loader.collate_fn
    loader.collate_fn = _Collate(users, loader.dataset if knows_indices else None)
    try:
        yield
    finally:
        loader.collate_fn = users


class _Collate:
    """Makes its first batch again if that has made a generator, as transformers' collators do."""

    def __init__(self, users: Any, dataset: Any) -> None:
        self._users = users
        self._dataset = dataset  # None for a stream
        self._is_first = True

    def __call__(self, samples: Any) -> Any:
        if (adoption := Adoption.current) is None:
            return self._users(samples)
        is_first, self._is_first = self._is_first, False
        if self._dataset is None:
            return self._from_stream(adoption, samples, is_first)
        batch = self._users(samples)
        if not (is_first and adoption.find_again()):
            return batch
        generators.seed(*adoption.last)
        if load_all := getattr(self._dataset, "__getitems__", None):
            return self._users(load_all(_loading.indices))
        return self._users([self._dataset[index] for index in _loading.indices])

    def _from_stream(self, adoption: Adoption, samples: Any, is_first: bool) -> Any:
        """A stream's batch has no index, but Python's generator is part of its state."""
        if is_first:
            states, kept = generators.cpu_states(), samples
            with contextlib.suppress(Exception):
                kept = copy.deepcopy(samples)  # which collators often change
            batch = self._from_stream(adoption, samples, False)
            if not adoption.find_again():
                return batch
            generators.set_cpu_states(states)
            samples = kept
        if adoption.found:
            adoption.seed(random.getrandbits(62))
        return self._users(samples)
