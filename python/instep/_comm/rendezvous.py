"""How ranks talk during the set-up, once they have introduced themselves."""

from __future__ import annotations

import contextlib
import json
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.all_gather import all_gather
from instep._comm.check_in import StoreCheckIn
from instep._waiting import Waiter, poll_watched

Gather = Callable[[Any], list[Any]]  # an all-gather of JSON values


class Rendezvous:
    """Rounds of all-gather. ``store`` has no keys yet, and ``waiter`` explains each wait."""

    def __init__(
        self, group: dist.ProcessGroup, store: c10d.Store, waiter: StoreCheckIn | _C.Watchdog
    ) -> None:
        self.group = group
        self.store = store
        self.waiter = waiter
        self._rounds = 0

    def gather(self, mine: object) -> list[Any]:
        """Every rank's JSON value."""
        if isinstance(self.waiter, _C.Watchdog):
            self.waiter.count_round()
            return self._through_store(mine, self.waiter)
        with self.waiter:
            # With no monitor yet, only a closed connection shows the death of a whole host.
            if groups.carries_cpu(self.group):
                return all_gather(self.group, mine, self.waiter)
            return self._through_store(mine, self.waiter)

    def _through_store(self, mine: object, waiter: Waiter) -> list[Any]:
        """The last rank to arrive reads all values, and the others one key."""
        self._rounds += 1
        store, size = c10d.PrefixStore(str(self._rounds), self.store), self.group.size()
        keys = [str(rank) for rank in range(size)]
        since = time.monotonic()
        try:
            store.set(keys[self.group.rank()], json.dumps(mine))
            if store.add("writers", 1) == size:
                packed: Any = zlib.compress(b"[%b]" % b",".join(store.multi_get(keys)))
                store.set("all", packed)
            # The store's own wait could be neither interrupted nor explained.
            poll_watched(lambda: store.check(["all"]), waiter, since)
            values: list[Any] = json.loads(zlib.decompress(store.get("all")))
        except dist.DistError as error:
            waiter.failed(str(error))
            raise
        with contextlib.suppress(dist.DistError):  # the store may have ended with its rank
            store.add("readers", 1)
            if self.group.rank() == 0:
                # The values may hold an error that ends this process, and the store with it.
                poll_watched(lambda: store.add("readers", 0) == size, waiter, time.monotonic())
                groups.delete_keys(store, [*keys, "writers", "all", "readers"])
        return values
