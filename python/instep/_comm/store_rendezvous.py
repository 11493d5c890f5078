"""Rounds of all-gather through the store, with a watchdog on each wait."""

from __future__ import annotations

import contextlib
import json
import time
import zlib
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C

_TICK_SECONDS = 0.05


class StoreRendezvous:
    def __init__(self, group: dist.ProcessGroup, store: c10d.Store, watchdog: _C.Watchdog) -> None:
        self.group = group
        self.store = store
        self.watchdog = watchdog
        self._rounds = 0

    def gather(self, mine: object) -> list[Any]:
        """Every rank's JSON value. The last to arrive reads them all, and the others one key."""
        self._rounds += 1
        self.watchdog.count_round()
        store, size = c10d.PrefixStore(str(self._rounds), self.store), self.group.size()
        keys = [str(rank) for rank in range(size)]
        since = time.monotonic()
        try:
            store.set(keys[self.group.rank()], json.dumps(mine))
            if store.add("writers", 1) == size:
                packed: Any = zlib.compress(b"[%b]" % b",".join(store.multi_get(keys)))
                store.set("all", packed)
            # The store's own wait could be neither interrupted nor explained.
            while not store.check(["all"]):
                time.sleep(min((time.monotonic() - since) / 4, _TICK_SECONDS))
                self.watchdog.still_waiting(since)
            values: list[Any] = json.loads(zlib.decompress(store.get("all")))
        except dist.DistError as error:
            self.watchdog.failed(str(error))
            raise
        # The last reader deletes the keys, unless the store cannot, or has ended with its rank.
        with contextlib.suppress(RuntimeError):
            if store.add("readers", 1) == size:
                for key in (*keys, "writers", "all", "readers"):
                    store.delete_key(key)
        return values
