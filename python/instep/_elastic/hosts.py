"""Keeps a launcher's store, and follows the other launchers' stores.

The rendezvous endpoint is only where a launcher first asks. Each tells the others of all that it
knows, so that the job needs none of them in particular.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import os
import socket
import threading
import time
from typing import Any, TypedDict

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep._comm.addresses import address_towards
from instep._elastic import records
from instep._elastic.records import Directory, Record

Address = tuple[str, int]
TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 2.0
_TIMEOUT = datetime.timedelta(seconds=30)


class _News(TypedDict):
    """What one launcher says."""

    host: str
    job: str
    version: int
    order: int
    founders: list[str]
    addresses: list[Address]
    records: dict[str, Record]


@dataclasses.dataclass
class _Other:
    news: _News
    address: Address
    heard: float  # when its latest news was asked for
    vanished_after: float | None = None

    @property
    def has_vanished(self) -> bool:
        return self.vanished_after is not None

    def note_vanished(self) -> None:
        if not self.has_vanished:
            self.vanished_after = time.monotonic() - self.heard


class Hosts:
    def __init__(self, endpoint: Address | None, address: str | None, job: str, order: int) -> None:
        """``address`` is this host's, and ``order`` sorts the hosts of a new job."""
        self.name = os.urandom(4).hex()
        self.store = _keep_store(endpoint[1] if endpoint else 0)
        self.is_first = endpoint is None  # it is at the endpoint, so it would start a new job
        self._endpoint = endpoint
        self._own = address
        self._news = _News(
            host=self.name, job=job, version=0, order=order, founders=[], addresses=[], records={}
        )
        self._lock = threading.Lock()  # guards the next
        self._others: dict[str, _Other] = {}
        self._followed: set[Address] = set()
        self._texts: dict[str, str] = {}
        self._is_closed = threading.Event()
        self._threads: list[threading.Thread] = []
        for key in ("founders", "addresses"):
            self.store.set(key, "")

    def close(self) -> None:
        if self._followed:
            time.sleep(6 * TICK_SECONDS)  # for the others to read the last news
        self._is_closed.set()
        for thread in self._threads:
            thread.join(2 * TICK_SECONDS)  # one that waits for a silent host never ends

    def update(self, own: dict[str, Record]) -> Directory:
        """Publishes this host's records, and gives its ranks all that is known."""
        with self._lock:
            others = [dataclasses.replace(other) for other in self._others.values()]
        if self._endpoint is not None:
            self._follow_new_addresses(self._endpoint, others)
        if not (founders := self._news["founders"]):
            told = json.loads(self.store.get("founders") or "[]")
            founders = next(filter(None, [told, *(other.news["founders"] for other in others)]), [])
        addresses = sorted(other.address for other in others if not other.has_vanished)
        news = self._news | {"records": dict(own), "founders": founders, "addresses": addresses}
        if news != self._news or not self._texts:
            self._news = news | {"version": news["version"] + 1}
            self._set("news", self._news)
        directory = Directory(founders=founders, records=dict(own), stores={})
        for other in others:
            directory["stores"][other.news["host"]] = other.address
            end = (
                Record()
                if other.vanished_after is None
                else Record(vanished_after=other.vanished_after)
            )
            for name, record in other.news["records"].items():
                directory["records"][name] = record | end
        self._set(records.DIRECTORY, directory)
        return directory

    def _set(self, key: str, value: object) -> None:
        if (text := json.dumps(value)) != self._texts.get(key):
            self._texts[key] = text
            self.store.set(key, text)

    def candidates(self) -> list[list[str]]:
        """The processes of each host that has arrived, in the order of their ranks."""
        with self._lock:
            news = [other.news for other in self._others.values() if not other.has_vanished]
        ordered = sorted([self._news, *news], key=lambda one: one["order"])
        return [list(one["records"]) for one in ordered]

    def found(self, founders: list[str]) -> None:
        """Unless a launcher of a running job has been here first."""
        self.store.compare_set("founders", "", json.dumps(founders))

    def silence_of(self, host: str) -> float:
        with self._lock:
            other = self._others.get(host)
        return 0.0 if other is None else time.monotonic() - other.heard

    def _follow_new_addresses(self, endpoint: Address, others: list[_Other]) -> None:
        told = [json.loads(line) for line in self.store.get("addresses").splitlines()]
        passed_on = [address for other in others for address in other.news["addresses"]]
        for address in {endpoint, *map(tuple, told + passed_on)} - self._followed:
            self._followed.add(address)
            thread = threading.Thread(target=self._follow, args=[address], daemon=True)
            self._threads.append(thread)
            thread.start()

    def _follow(self, address: Address) -> None:
        """A host is gone if its address refuses a connection, or another launcher answers there."""
        known: _Other | None = None
        while not self._is_closed.is_set():
            try:
                # The store's client would try again and again, and not say why it failed.
                socket.create_connection(address, _CONNECT_SECONDS).close()
                store = c10d.TCPStore(*address, timeout=_TIMEOUT)
                news: _News = json.loads(store.get("news"))
                if known is not None and news["host"] != known.news["host"]:
                    known.note_vanished()
                if news["host"] == self.name:
                    self.is_first |= address == self._endpoint
                    return
                if news["job"] == self._news["job"]:
                    self._introduce(store, address)
                    while not self._is_closed.is_set():
                        known = self._hear(store, address)
                        self._is_closed.wait(TICK_SECONDS)
            except ConnectionRefusedError:
                if known is not None:
                    known.note_vanished()
            except dist.DistError:
                continue
            except (OSError, ValueError):
                pass
            self._is_closed.wait(_RETRY_SECONDS)

    def _introduce(self, store: Any, address: Address) -> None:
        if founders := self._news["founders"]:
            store.compare_set("founders", "", json.dumps(founders))
        own = self._own or address_towards(address[0]) or socket.gethostname()
        store.append("addresses", json.dumps([own, self.store.port]) + "\n")

    def _hear(self, store: c10d.Store, address: Address) -> _Other:
        asked = time.monotonic()  # this process may be frozen before it reads the answer
        news: _News = json.loads(store.get("news"))
        with self._lock:
            other = self._others.setdefault(news["host"], _Other(news, address, 0.0))
            if news["version"] > other.news["version"]:  # two addresses may lead to one host
                other.news = news
            other.heard = max(other.heard, asked)
            return other


def _keep_store(port: int) -> c10d.TCPStore:
    """At the endpoint's port, if that is free here."""
    with contextlib.suppress(dist.DistNetworkError):
        return c10d.TCPStore("127.0.0.1", port, None, True, _TIMEOUT, wait_for_workers=False)
    return c10d.TCPStore("127.0.0.1", 0, None, True, _TIMEOUT, wait_for_workers=False)
