"""Makes the Gloo backends that carry instep's own traffic between hosts."""

from __future__ import annotations

import dataclasses
import datetime
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import addresses, groups
from instep._comm.addresses import Offer
from instep._comm.hosts import Hosts
from instep._comm.rendezvous import Rendezvous
from instep._logger import Logger, printable, raise_logged
from instep._waiting import TICK_SECONDS, Waiter, in_background, is_done_within

# The store serves every rank in turn, so a large group gets longer.
_CONNECT_SECONDS = 40.0
_CONNECT_SECONDS_PER_RANK = 0.1
_MOST_ERROR_CHARACTERS = 500
_THREAD = "instep-connect"
_NO = ("0", "n", "no", "f", "false")  # as torch reads a variable


@dataclasses.dataclass
class GlooFactory:
    devices: Sequence[Any]  # one for each network interface
    timeout: float  # the group's
    # Where Gloo has left addresses, which are needed only until all ranks have connected.
    _address_keys: list[tuple[c10d.Store, list[str]]] = dataclasses.field(default_factory=list)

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
        self._address_keys.append((store, address_keys(rank, len(options._devices))))
        return backend

    def make_watched(
        self, waiter: Waiter, store: c10d.Store, threads: int, rank: int, size: int
    ) -> dist.ProcessGroupGloo:
        """Gloo's constructor would notice neither a death nor Ctrl-C."""
        attempt = in_background(lambda: self.make(store, threads, rank, size), _THREAD)
        since = time.monotonic()
        while not is_done_within(attempt, TICK_SECONDS):
            waiter.still_waiting(since)
        if error := attempt.exception():
            waiter.failed(str(error))
        return attempt.result()

    def delete_address_keys(self) -> None:
        while self._address_keys:
            groups.delete_keys(*self._address_keys.pop())


def address_keys(rank: int, devices: int) -> list[str]:
    """Where Gloo has put this rank's addresses, unless it reads them only at the first use."""
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() not in _NO
    return [] if is_lazy else [f"{device}/{rank}" for device in range(devices)]


def connect_on_known_devices(
    rendezvous: Rendezvous, hosts: Hosts, devices: Sequence[Any], log: Logger
) -> tuple[GlooFactory, dist.ProcessGroupGloo]:
    """The monitors' backend, beside the user's own Gloo backend. Collective."""
    timeout = groups.timeout_of(rendezvous.group)
    late = f"Gloo was still trying after the group's timeout of {timeout:g} s"

    def refuse(problems: Sequence[str]) -> NoReturn:
        table = _C.format_by_rank(problems, "  ").rstrip()
        message = f"ranks cannot make instep's own connections.\n{table}"
        raise_logged(log, _C.Error(message), "network")

    return _connect_monitors(rendezvous, hosts, lambda: devices, timeout, late, refuse)


def connect_on_new_addresses(
    rendezvous: Rendezvous, hosts: Hosts, offers: Sequence[Offer], log: Logger
) -> tuple[GlooFactory, dist.ProcessGroupGloo]:
    """The monitors' backend, on addresses that nothing has tried yet. Collective."""
    mine = addresses.revise(offers[hosts.rank], offers)
    offers = [Offer(**fields) for fields in rendezvous.gather(dataclasses.asdict(mine))]
    seconds = _CONNECT_SECONDS + len(offers) * _CONNECT_SECONDS_PER_RANK
    late = f"some were still trying after {seconds:.0f} s"

    def refuse(problem: str) -> NoReturn:
        table = _C.format_by_rank([offer.describe() for offer in offers], "  ")
        error = _C.Error(
            f"ranks cannot make instep's own connections, because {problem}.\n{table}"
            + addresses.ADVICE
        )
        raise_logged(log, error, "network")

    def refuse_first(problems: Sequence[str]) -> NoReturn:
        errors = (
            f"on rank {r} {text}" for r, text in enumerate(problems) if text not in ("", late)
        )
        refuse(next(errors, late))

    def make_devices() -> list[Any]:
        gloo: Any = dist.ProcessGroupGloo
        return [gloo.create_device(hostname=address) for address in mine.addresses]

    if ranks := [rank for rank, offer in enumerate(offers) if not offer.addresses]:
        refuse(f"there is no address to listen on for {_C.name_ranks(ranks)}")
    ranks = [rank for rank, offer in enumerate(offers) if addresses.is_loopback(offer)]
    if ranks and len({offer.network for offer in offers}) > 1:
        refuse(f"other hosts cannot reach the loopback address of {_C.name_ranks(ranks)}")
    return _connect_monitors(rendezvous, hosts, make_devices, seconds, late, refuse_first)


def _connect_monitors(
    rendezvous: Rendezvous,
    hosts: Hosts,
    make_devices: Callable[[], Sequence[Any]],
    seconds: float,
    late: str,
    refuse: Callable[[Sequence[str]], NoReturn],
) -> tuple[GlooFactory, dist.ProcessGroupGloo]:
    """Among the ranks ``hosts.across``. Until all have connected, they keep gathering.

    That raises if one has died. If one has a problem, which is ``late`` after ``seconds``, all
    ranks call ``refuse`` with every rank's.
    """

    def connect() -> tuple[GlooFactory, dist.ProcessGroupGloo]:
        factory = GlooFactory(make_devices(), groups.timeout_of(rendezvous.group))
        store = _C.polling_store(f"gloo{hosts.local_rank}", rendezvous.store)
        return factory, factory.make(store, 1, hosts.across.index(hosts.rank), len(hosts.across))

    attempt = in_background(connect, _THREAD)
    deadline = time.monotonic() + seconds
    while True:
        is_done, problem = is_done_within(attempt, 2 * TICK_SECONDS), ""
        if is_done and (error := attempt.exception()):
            problem = f"Gloo said: {printable(str(error))[:_MOST_ERROR_CHARACTERS].strip()}"
        elif not is_done and time.monotonic() > deadline:
            problem = late
        are_done, problems = zip(*rendezvous.gather((is_done, problem)), strict=True)
        if any(problems):
            refuse(problems)
        if all(are_done):
            return attempt.result()
