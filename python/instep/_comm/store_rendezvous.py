"""Rounds of all-gather through the store, with a watchdog on each wait."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C

_TICK_SECONDS = 0.05


class StoreRendezvous:
    def __init__(
        self,
        group: dist.ProcessGroup,
        store: c10d.Store,
        gloo_store: c10d.Store,
        watchdog: _C.Watchdog,
    ) -> None:
        self.group = group
        self.store = store
        self.gloo_store = gloo_store  # the same keys, for a thread that may block in it
        self.watchdog = watchdog
        self._rounds = 0

    def gather(self, mine: object) -> list[Any]:
        self._rounds += 1
        self.watchdog.count_round()
        keys = [f"{self._rounds}/{rank}" for rank in range(self.group.size())]
        since = time.monotonic()
        try:
            self.store.set(keys[self.group.rank()], json.dumps(mine))
            # The store's own wait could be neither interrupted nor explained.
            while not self.store.check(keys):
                time.sleep(min((time.monotonic() - since) / 4, _TICK_SECONDS))
                self.watchdog.still_waiting(since)
            texts = self.store.multi_get(keys)
        except dist.DistError as error:
            self.watchdog.failed(str(error))
            raise
        # The last reader deletes the keys, unless the store cannot, or has ended with its rank.
        with contextlib.suppress(RuntimeError):
            if self.store.add(readers := f"{self._rounds}/readers", 1) == len(keys):
                for key in (*keys, readers):
                    self.store.delete_key(key)
        return [json.loads(text) for text in texts]
