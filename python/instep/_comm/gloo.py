"""Makes the Gloo backends that carry instep's own traffic between hosts."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import addresses, groups
from instep._comm.addresses import Offer
from instep._comm.hosts import Gather, Hosts
from instep._logger import Logger, printable, raise_logged

# The store serves every rank in turn, so a large group gets longer.
_CONNECT_SECONDS = 40.0
_CONNECT_SECONDS_PER_RANK = 0.1
_TICK_SECONDS = 0.05
_MOST_ERROR_CHARACTERS = 500
OUTCOME_KEYS = ("connected", "outcome")  # see _await_all_ranks
_T = TypeVar("_T")


@dataclasses.dataclass
class GlooFactory:
    devices: Sequence[Any]  # one for each network interface
    timeout: float  # the group's
    # What the set-up has left in stores, and needs only until all ranks have connected.
    spent_keys: list[tuple[c10d.Store, str]] = dataclasses.field(default_factory=list)

    def make(self, store: c10d.Store, threads: int, rank: int, size: int) -> dist.ProcessGroupGloo:
        """A new backend among ``size`` of the group's ranks, which they alone set up."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # One thread is a promise of order, which a thread for each interface would break.
        options._devices = self.devices[:1] if threads == 1 else self.devices
        options._threads = threads * len(options._devices)
        # instep keeps the deadlines itself, so that it can explain them. Gloo's must come later.
        options._timeout = datetime.timedelta(seconds=2 * self.timeout + 60)
        backend: dist.ProcessGroupGloo = gloo(store, rank, size, options)
        self.spent_keys += address_keys(store, rank, len(options._devices))
        return backend

    def delete_spent_keys(self) -> None:
        spent, self.spent_keys = self.spent_keys, []
        delete_keys(spent)

    def make_watched(
        self, watchdog: _C.Watchdog, store: c10d.Store, threads: int, rank: int, size: int
    ) -> dist.ProcessGroupGloo:
        """Gloo's constructor would notice neither a death nor Ctrl-C."""
        attempt = in_background(lambda: self.make(store, threads, rank, size))
        since = time.monotonic()
        while not concurrent.futures.wait([attempt], _TICK_SECONDS).done:
            watchdog.still_waiting(since)
        if error := attempt.exception():
            watchdog.failed(str(error))
        return attempt.result()


def address_keys(store: c10d.Store, rank: int, devices: int) -> list[tuple[c10d.Store, str]]:
    """Where Gloo has put this rank's addresses, unless it reads them only at the first use."""
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() not in (
        "0",
        "n",
        "no",
        "f",
        "false",
    )
    return [] if is_lazy else [(store, f"{device}/{rank}") for device in range(devices)]


def delete_keys(keys: Sequence[tuple[c10d.Store, str]]) -> None:
    with contextlib.suppress(RuntimeError):  # not every store can, and one may end with its rank
        for store, key in keys:
            store.delete_key(key)


def _make_first(factory: GlooFactory, store: c10d.Store, hosts: Hosts) -> dist.ProcessGroupGloo:
    """The monitor's backend, among the ranks ``hosts.across``."""
    store = _C.polling_store(str(hosts.local_rank), store)
    return factory.make(store, 1, hosts.across.index(hosts.rank), len(hosts.across))


def connect_on_known_devices(
    group: dist.ProcessGroup,
    store: c10d.Store,
    hosts: Hosts,
    devices: Sequence[Any],
    gather: Gather,
    log: Logger,
) -> tuple[GlooFactory, dist.ProcessGroupGloo]:
    """The group's first Gloo backend, beside the user's. Collective.

    Until all have connected, ranks keep calling ``gather``, which raises if one has died.
    """
    factory = GlooFactory(devices, groups.timeout_of(group))
    attempt = in_background(lambda: _make_first(factory, store, hosts))
    deadline = time.monotonic() + factory.timeout
    while True:
        is_done = bool(concurrent.futures.wait([attempt], 2 * _TICK_SECONDS).done)
        problem = ""
        if is_done and (error := attempt.exception()):
            problem = _quote(error)
        elif not is_done and time.monotonic() > deadline:
            problem = f"Gloo was still trying after the group's timeout of {factory.timeout:g} s"
        are_done, problems = zip(*gather((is_done, problem)), strict=True)
        if any(problems):
            table = _C.format_by_rank(problems, "  ").rstrip()
            message = f"ranks cannot make instep's own connections.\n{table}"
            raise_logged(log, _C.Error(message), "network")
        if all(are_done):
            return factory, attempt.result()


def _quote(error: BaseException) -> str:
    return f"Gloo said: {printable(str(error))[:_MOST_ERROR_CHARACTERS].strip()}"


def connect_on_new_addresses(
    group: dist.ProcessGroup,
    store: c10d.Store,
    hosts: Hosts,
    offers: Sequence[Offer],
    gather: Gather,
    check: Callable[[], object],
    log: Logger,
) -> tuple[GlooFactory, dist.ProcessGroupGloo]:
    """The group's first Gloo backend, on addresses that nothing has tried yet. Collective.

    If any two ranks cannot connect, every rank raises. ``gather`` is an all-gather of JSON values,
    and ``check`` raises if a rank has died.
    """
    mine = addresses.revise(offers[group.rank()], offers)
    offers = [Offer(**fields) for fields in gather(dataclasses.asdict(mine))]

    def refuse(problem: str) -> NoReturn:
        table = _C.format_by_rank([offer.describe() for offer in offers], "  ")
        error = _C.Error(
            f"ranks cannot make instep's own connections, because {problem}.\n{table}"
            + addresses.CURE
        )
        raise_logged(log, error, "network")

    if ranks := [rank for rank, offer in enumerate(offers) if not offer.addresses]:
        refuse(f"there is no address to listen on for {_C.name_ranks(ranks)}")
    ranks = [rank for rank, offer in enumerate(offers) if addresses.is_loopback(offer)]
    if ranks and len({offer.network for offer in offers}) > 1:
        refuse(f"other hosts cannot reach the loopback address of {_C.name_ranks(ranks)}")

    def connect() -> tuple[GlooFactory, dist.ProcessGroupGloo]:
        gloo: Any = dist.ProcessGroupGloo
        devices = [gloo.create_device(hostname=address) for address in mine.addresses]
        factory = GlooFactory(devices, groups.timeout_of(group))
        return factory, _make_first(factory, store, hosts)

    attempt = in_background(connect)
    if problem := _await_all_ranks(attempt, store, group, check):
        refuse(problem)
    return attempt.result()


def in_background(function: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """On a thread that does not keep the process alive, as an executor's would."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="instep-connect", daemon=True).start()
    return future


def _await_all_ranks(
    attempt: concurrent.futures.Future[Any],
    store: c10d.Store,
    group: dist.ProcessGroup,
    check: Callable[[], object],
) -> str:
    """The first problem that any rank has met, or nothing once all have connected."""
    rank, size = group.rank(), group.size()
    limit = _CONNECT_SECONDS + size * _CONNECT_SECONDS_PER_RANK
    since = time.monotonic()
    has_counted, problem = False, ""
    try:
        while not store.check(["outcome"]):
            check()
            waited = time.monotonic() - since
            if attempt.done() and (error := attempt.exception()):
                problem = f"on rank {rank} {_quote(error)}"
            elif attempt.done() and not has_counted:
                has_counted = True
                if store.add("connected", 1) == size:
                    store.compare_set("outcome", "", "connected")
            elif waited > limit:
                problem = f"some were still trying after {limit:.0f} s"
            else:
                time.sleep(min(waited / 4, _TICK_SECONDS))
            if problem:
                store.compare_set("outcome", "", problem)
        outcome = store.get("outcome").decode()
    except dist.DistError:
        return problem or "the rank that keeps the store gave up"
    if outcome != "connected" and rank == 0:
        time.sleep(10 * _TICK_SECONDS)  # the store may end with this process, and all must read it
    return "" if outcome == "connected" else outcome
