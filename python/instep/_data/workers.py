"""What a run asks of a loader's worker processes."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from instep import _C
from instep._state import generators

Place = tuple[generators.Bases, int]  # a rank's, and the epoch


class SeededIndices(list[int]):
    """A batch's indices. A worker unpickles them just before it loads the batch, which seeds it."""

    bases: generators.Bases
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.bases, self.number)


def _seed_worker(indices: list[int], bases: generators.Bases, number: int) -> list[int]:
    if get_worker_info() is not None:
        generators.seed(bases, number)
    return indices


@contextlib.contextmanager
def protected(stream: object = None, place: Callable[[], Place] | None = None) -> Iterator[None]:
    """The workers that any loader starts meanwhile outlive a signal to the whole job.

    A worker's death would raise in its rank before that could save. ``stream``'s workers are also
    seeded from ``place()``, and add their generators to their data set's state.
    """

    def get(loader: DataLoader[Any]) -> _WorkerStart:
        return _WorkerStart(
            vars(loader).get("worker_init_fn"), place() if place and loader is stream else None
        )

    def put(loader: DataLoader[Any], start: Any) -> None:
        vars(loader)["worker_init_fn"] = start.users if isinstance(start, _WorkerStart) else start

    before = vars(DataLoader).get("worker_init_fn")
    setattr(DataLoader, "worker_init_fn", property(get, put))  # noqa: B010
    try:
        yield
    finally:
        delattr(DataLoader, "worker_init_fn")
        if before is not None:  # an outer Run's
            setattr(DataLoader, "worker_init_fn", before)  # noqa: B010


class _WorkerStart:
    def __init__(self, users: Callable[[int], None] | None, place: Place | None) -> None:
        self.users = users
        self._place = place
        self._rank = os.getpid()
        # A worker that is spawned unpickles these together with the data set that holds them.
        self._adopted = list(generators.adopted)

    def __call__(self, worker: int) -> None:
        _C.obey_sigterm_only_from(self._rank)
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to its own programs
        generators.adopted[:] = self._adopted
        if self.users is not None:
            self.users(worker)
        if self._place is not None and (info := get_worker_info()) is not None:
            bases, epoch = self._place
            generators.seed(bases, generators.number_for("worker", worker, epoch))
            if hasattr(info.dataset, "state_dict"):
                _add_generators_to_state(info.dataset)


def _add_generators_to_state(dataset: Any) -> None:
    save, load = dataset.state_dict, dataset.load_state_dict

    def load_both(state: dict[str, Any]) -> None:
        load(state["dataset"])
        generators.set_cpu_states(state["generators"])

    dataset.state_dict = lambda: {"dataset": save(), "generators": generators.cpu_states()}
    dataset.load_state_dict = load_both
