"""Follows a framework through a ``DataLoader``, so that another process can go on from there.

The batches of a pass depend on the generators' states at four moments: when the iterator is made
("iter"), when the sampler begins ("order"), when a batch is loaded ahead of its step ("ahead"), and
in each worker after its last batch. Nothing here changes what an undisturbed pass gives.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import json
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from instep._data import workers
from instep._data.sampler import GlobalBatchSampler
from instep._frameworks.generators import Generators, States, part, under

Loader = DataLoader[Any]
_ITER = DataLoader.__iter__
_DATA, _COLLATE = (".dataset",), (".collate_fn",)  # how their generators' names begin


def why_unknown(loader: object) -> str:
    """Empty if its position can be followed."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__}"
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset"
    if type(loader).__iter__ is not DataLoader.__iter__:
        return f"a {type(loader).__name__}"
    if isinstance(loader.sampler, GlobalBatchSampler):
        return "an instep.GlobalBatchSampler outside a Run"
    return "" if getattr(loader, "in_order", True) else "a loader with in_order=False"


def describe(loader: Loader) -> str:
    """Tells a script's loaders apart, on any number of ranks."""
    dataset: Any = loader.dataset
    samples = len(dataset) if hasattr(dataset, "__len__") else "?"
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return f"{samples} samples in batches of {size}"


def _has_live_workers(loader: Loader) -> bool:
    return loader._iterator is not None


def _set_all(
    generators: Generators, states: States, holders: tuple[str, ...], use: Callable[[], object]
) -> None:
    """``holders`` may make theirs only at their first ``use`` in each process."""
    if any(name.startswith(holders) and not generators.has(name) for name in states):
        with generators.isolated(), contextlib.suppress(Exception):
            use()
        generators.add_inside()
    generators.set(states)


class _Plan(NamedTuple):
    states: States
    batches: int


class Loading:
    """``training()`` gives the loader to follow, if there is one by now."""

    def __init__(
        self,
        generators: Generators,
        training: Callable[[], Loader | None],
        loads_ahead: bool,
        on_other_order: Callable[[], None],
    ) -> None:
        self.generators = generators
        self.loads_ahead = loads_ahead
        self.on_other_order = on_other_order
        self.is_following = False  # set while the framework, and not the script, may begin a pass
        self.workers: dict[int, States] = {}  # after the last batch that each one gave
        self.owed: dict[int, States] = {}  # to workers that a resume has started anew
        self._training = training
        self._loader: Loader | None = None
        self._pass: _Pass | None = None
        self.newest: _Pass | None = None  # the script's own passes count too
        self._plan: _Plan | None = None
        self._persistent: weakref.WeakKeyDictionary[Loader, str] = weakref.WeakKeyDictionary()
        self._were_alive: list[str] = []

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        try:
            with mock.patch.object(DataLoader, "__iter__", lambda loader: self._iterate(loader)):
                yield
        finally:
            if self._loader is not None:
                self._loader._iterator = None  # its workers add their states to each batch
            self._pass = self.newest = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        before, self.is_following = self.is_following, True
        try:
            yield
        finally:
            self.is_following = before

    def adopt(self) -> Loader | None:
        """Looks for the loader's own generators, once."""
        loader = self._training()
        if loader is not None and loader is not self._loader:
            self._loader, self._pass, self.workers = loader, None, {}
            loader._iterator = None
            names = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
            self.generators.add_inside(**{name: getattr(loader, name) for name in names})
        return loader

    def set_generators(self, states: States) -> None:
        loader: Any = self.adopt()
        _set_all(
            self.generators,
            states,
            _DATA + _COLLATE,
            lambda: loader.collate_fn([loader.dataset[0]]),
        )

    def end_pass(self) -> None:
        self._pass = self._plan = None
        if self._loader is None or not self._loader.persistent_workers:
            self.workers, self.owed = {}, {}

    def states(self, batches: int) -> States:
        """When the framework has used that many batches of the pass."""
        alive = [name for loader, name in self._persistent.items() if _has_live_workers(loader)]
        found = {"alive": json.dumps(sorted(alive + self._were_alive)).encode()}
        table = self.workers
        if self._plan is not None:
            found = self._plan.states | found
        elif (current := self._pass) is not None:
            found |= current.first
            found["indices"] = b"%d" % current.digests.get(batches, 0)
            if current.taken > batches:
                found["is ahead"], table = b"", current.workers_before
                found |= under("ahead", current.before)
        for worker, states in table.items():
            found |= under(f"worker {worker}", states)
        return found

    def note_alive(self, states: States) -> None:
        """Persistent workers draw from the generators when they start, but not in later passes."""
        self._were_alive = json.loads(states.get("alive", b"[]"))

    def resume(self, states: States, batches: int | None) -> None:
        """The next pass goes on after ``batches``, or is a new one if that is None."""
        loader = self.adopt()
        found = (
            part(f"worker {n}", states) for n in range(0 if loader is None else loader.num_workers)
        )
        self.workers = {worker: own for worker, own in enumerate(found) if own}
        self.owed = dict(self.workers)
        if batches is None or not part("iter", states):
            self.end_pass()
        else:
            kept = {k: state for k, state in states.items() if not k.startswith(("now", "worker"))}
            self._plan = _Plan(kept, batches)

    def _iterate(self, loader: Loader) -> Iterator[Any]:
        with workers.protected():
            is_training = loader is self.adopt()
            if loader.persistent_workers:
                self._persistent[loader] = name = describe(loader)
                if name in self._were_alive:
                    self._were_alive.remove(name)
                    if not _has_live_workers(loader):
                        with self.generators.isolated():
                            _Pass(self, loader, None) if is_training else _ITER(loader)
            if not is_training:
                return _ITER(loader)
            if not self.is_following:
                return _Pass(self, loader, None)
            plan, self._plan = self._plan, None
            if plan is None:
                self.end_pass()
            with self.generators.isolated() if plan else contextlib.nullcontext():
                self._pass = _Pass(self, loader, plan or _Plan({}, 0))
            return self._pass


class _Pass:
    """An iterator over the loader's batches. Without a plan, it is the script's own."""

    def __init__(self, loading: Loading, loader: Loader, plan: _Plan | None) -> None:
        self.loading = loading
        self.plan = plan
        self.workers = loader.num_workers
        saved, self.taken = plan or ({}, 0)
        # Each worker keeps its share of the batches, so a few are loaded only to be dropped.
        self.skipped = self.taken - self.taken % max(self.workers, 1)
        self.digests: dict[int, int] = {}  # of the indices so far, by the number of batches
        self.before: States = {}
        self.workers_before: dict[int, States] = {}
        self.order: _Order | None = None
        self._ready: collections.deque[Any] = collections.deque()
        loading.generators.set(part("iter", saved))
        self.first = under("iter", loading.generators.get())
        loading.newest = self
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes: dict[str, object] = {name: _Indices(loading, getattr(loader, name))}
        if self.workers:
            changes["collate_fn"] = _CollateWithStates(loader.collate_fn)
        before = {name: vars(loader)[name] for name in changes}
        vars(loader).update(changes)
        try:
            self._batches = _ITER(loader)
        finally:
            vars(loader).update(before)
        if part("order", saved):
            self._catch_up(saved)

    def _catch_up(self, saved: States) -> None:
        assert self.order is not None
        self.order.begin()
        for _ in itertools.islice(self._batches, self.taken - self.skipped):
            pass
        if "indices" in saved and int(saved["indices"]) != self.digests.get(self.taken, 0):
            self.loading.on_other_order()
        if "is ahead" in saved:
            self.loading.generators.set(part("ahead", saved))
            self._ready.extend(itertools.islice(self, 1))

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self._ready:
            return self._ready.popleft()
        loading = self.loading
        before = loading.generators.get() if loading.loads_ahead and not self.workers else {}
        batch = next(self._batches)
        if self.taken == 0:
            loading.generators.add_inside()
        self.digests.pop(self.taken - 1, None)
        self.taken, self.before, self.workers_before = self.taken + 1, before, loading.workers
        if self.workers:
            batch, worker, states = batch
            loading.workers = {**loading.workers, worker: pickle.loads(states)}
        return batch


class _Indices:
    """Stands for the sampler. Persistent workers keep it from one pass to the next."""

    def __init__(self, loading: Loading, sampler: Any) -> None:
        self._loading = weakref.ref(loading)
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self._sampler)
        current = None if (loading := self._loading()) is None else loading.newest
        if current is None or current.plan is None:
            return indices
        current.order = _Order(current, indices)
        return current.order


class _Order:
    def __init__(self, current: _Pass, indices: Iterator[Any]) -> None:
        self._pass = weakref.proxy(current)  # dropping the pass is what ends its workers
        self._indices = indices
        self._count = self._digest = 0
        self._has_begun = False

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun, current = True, self._pass
        current.loading.generators.set(part("order", current.plan.states))
        current.first |= under("order", current.loading.generators.get())
        with contextlib.suppress(StopIteration):
            while self._count < current.skipped:
                current.digests.clear()
                self._next()

    def _next(self) -> Any:
        batch = next(self._indices)
        self._count += 1
        self._digest = zlib.crc32(repr(batch).encode(), self._digest)
        self._pass.digests[self._count] = self._digest
        return batch

    def __iter__(self) -> _Order:
        return self

    def __next__(self) -> Any:
        self.begin()
        number, current, batch = self._count, self._pass, self._next()
        if current.workers and number >= current.plan.batches:
            states = current.loading.owed.pop(number % current.workers, None)
            return batch if states is None else _WithStates(batch, states)
        return batch


class _WithStates(NamedTuple):
    """A batch's indices. A worker unpickles them just before it loads the batch."""

    indices: Any
    states: States

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_in_worker, tuple(self)


_of_worker: list[Generators] = []
_owed_to_worker: States = {}  # for the generators of its collate_fn, which it meets later


def _workers_generators() -> Generators:
    if not _of_worker:
        info: Any = get_worker_info()
        _of_worker.append(Generators())
        _of_worker[0].add_inside(dataset=info.dataset)
    return _of_worker[0]


def _set_in_worker(indices: Any, states: States) -> Any:
    info: Any = get_worker_info()
    index = indices[0] if isinstance(indices, list) and indices else indices
    _set_all(_workers_generators(), states, _DATA, lambda: info.dataset[index])
    _owed_to_worker.update({k: s for k, s in states.items() if k.startswith(_COLLATE)})
    return indices


class _CollateWithStates:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._is_first = True

    def __call__(self, samples: Any) -> tuple[Any, int, bytes]:
        generators = _workers_generators()
        if _owed_to_worker:
            generators.add_inside(collate_fn=self._collate)
            _set_all(
                generators, _owed_to_worker, _COLLATE, lambda: self._collate(copy.deepcopy(samples))
            )
            _owed_to_worker.clear()
        batch = self._collate(samples)
        if self._is_first:
            self._is_first = False
            generators.add_inside(collate_fn=self._collate)
        info: Any = get_worker_info()
        return batch, info.id, pickle.dumps(generators.get())
