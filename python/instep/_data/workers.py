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
from instep._state.generators import Adoption

Place = tuple[generators.Bases, int]  # a rank's, and the epoch


@contextlib.contextmanager
def protected(own: object = None, place: Callable[[], Place] | None = None) -> Iterator[None]:
    """The workers that any loader starts meanwhile outlive a signal to the whole job.

    A worker's death would raise in its rank before that could save. The workers of a run's ``own``
    loader also adopt its generators. With a ``place`` that loader is a stream, whose workers are
    seeded from there, and add their generators to their data set's state.
    """

    def get(loader: DataLoader[Any]) -> _WorkerStart:
        users = vars(loader).get("worker_init_fn")
        if loader is not own:
            return _WorkerStart(users, None, None)
        return _WorkerStart(users, Adoption.current, place() if place else None)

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
    def __init__(
        self, users: Callable[[int], None] | None, adoption: Adoption | None, place: Place | None
    ) -> None:
        self.users = users
        self._place = place
        self._rank = os.getpid()
        # A spawned worker unpickles it together with the data set that holds its generators.
        self._adoption = adoption

    def __call__(self, worker: int) -> None:
        _C.obey_sigterm_only_from(self._rank)
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to its own programs
        if self.users is not None:
            self.users(worker)
        Adoption.current = self._adoption
        if self._adoption is not None:
            self._adoption.find_again()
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
