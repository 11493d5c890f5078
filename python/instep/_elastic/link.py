"""A rank's line to the launcher of its host."""

from __future__ import annotations

import datetime
import json
import time

from torch._C import _distributed_c10d as c10d

from instep._elastic import records
from instep._elastic.membership import Fate, Peer, Proposal
from instep._elastic.records import Directory, Record

_LOOK_SECONDS = 0.25
_LOCAL_TIMEOUT = datetime.timedelta(seconds=60)


class Link:
    def __init__(self, settings: records.Settings, timeout: datetime.timedelta) -> None:
        """``timeout`` is the group's."""
        self._timeout = timeout
        self.name = settings["name"]
        self.fewest_ranks = settings["fewest_ranks"]
        self._store = c10d.TCPStore("127.0.0.1", settings["port"], timeout=_LOCAL_TIMEOUT)
        self._stores = {records.host_of(self.name): self._store}
        self._record: Record = {}
        self._text = b""
        self._next_look = 0.0
        self.directory: Directory
        self.peers: dict[str, Peer]
        self.refresh()

    def publish(self, news: Record) -> None:
        if (record := self._record | news) != self._record:
            self._record = record
            self._store.set(self.name, json.dumps(record))
            self._store.check([self.name])  # the answer proves that it has arrived

    def refresh(self) -> None:
        if (text := self._store.get(records.DIRECTORY)) != self._text:
            self._text, self.directory = text, json.loads(text)
            self.peers = {name: self._peer(r) for name, r in self.directory["records"].items()}

    def waiting(self) -> list[str]:
        """The processes that wait to be admitted. Between two looks, none."""
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look = now + _LOOK_SECONDS
        self.refresh()
        known = Proposal.decode(self._record["proposal"])
        return [
            name
            for name, record in self.directory["records"].items()
            if record.get("role") == "waiting" and records.is_running(record)
            if name not in known.members and name not in known.excluded
        ]

    def label_of(self, name: str) -> str:
        return self.directory["records"].get(name, {}).get("label", name)

    def store_of(self, name: str) -> c10d.Store:
        """That of the process's launcher. It may block, if that host is cut off."""
        host = records.host_of(name)
        if host not in self._stores:
            address = self.directory["stores"][host]
            self._stores[host] = c10d.TCPStore(*address, timeout=self._timeout)
        return self._stores[host]

    def _peer(self, record: Record) -> Peer:
        proposal = Proposal.decode(record["proposal"]) if "proposal" in record else None
        if "status" in record or record.get("has_left"):
            return Peer(proposal, Fate.ENDED)
        if "vanished_after" not in record:
            return Peer(proposal, Fate.RUNNING)
        is_recent = record["vanished_after"] < self._timeout.total_seconds()
        return Peer(proposal, Fate.VANISHED if is_recent else Fate.OVERDUE)
