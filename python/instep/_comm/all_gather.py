"""An all-gather of small values that needs no connection of instep's own.

If the group carries only an accelerator's tensors, they go through its store. A first collective on
NCCL blocks the host until every rank has made it, and can be neither interrupted nor explained. The
store may hold keys from before a restart, so each exchange is proved fresh by nonces: rank 0 posts
one, the others answer it, and rank 0 publishes the answers.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.check_in import StoreCheckIn

_TICK_SECONDS = 0.05


def all_gather(group: dist.ProcessGroup, mine: object, check_in: StoreCheckIn) -> list[Any]:
    """Every rank's JSON value."""
    if groups.carries_cpu(group):
        return list(map(json.loads, _C.gather(group, json.dumps(mine), check_in)))
    store = _store_of(group)
    nonce, since = uuid.uuid4().hex, time.monotonic()

    def pause() -> None:
        time.sleep(min((time.monotonic() - since) / 4, _TICK_SECONDS))
        check_in.still_waiting(since)

    try:
        if group.rank() == 0:
            entries = _collect(store, group.size(), [nonce, mine], pause)
        else:
            entries = _answer(store, group.rank(), [nonce, mine], pause)
    except dist.DistError as error:
        check_in.failed(str(error))
    return [value for _, value in entries]


def spent_keys(group: dist.ProcessGroup) -> list[tuple[c10d.Store, str]]:
    """What may be deleted once no rank is in ``all_gather``."""
    if groups.carries_cpu(group):
        return []
    store, answers = _store_of(group), (f"answer/{rank}" for rank in range(1, group.size()))
    return [(store, key) for key in ("question", "entries", "published", *answers)]


def _store_of(group: dist.ProcessGroup) -> c10d.Store:
    return groups.bounded_store(group, "rendezvous")


def _read(store: c10d.Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


def _collect(store: c10d.Store, size: int, entry: list[Any], pause: Callable[[], None]) -> Any:
    entries = [entry]
    store.set("question", json.dumps(entry[0]))
    for rank in range(1, size):
        while not (answer := _read(store, f"answer/{rank}")) or answer[0] != entry[0]:
            pause()
        entries.append(answer[1])
    store.set("entries", json.dumps(entries))
    store.set("published", json.dumps(entry[0]))
    # What they say may be an error that ends this process, and the store with it.
    while store.add(f"readers/{entry[0]}", 0) < size - 1:
        pause()
    store.delete_key(f"readers/{entry[0]}")
    return entries


def _answer(store: c10d.Store, rank: int, entry: list[Any], pause: Callable[[], None]) -> Any:
    answered, is_stale = None, False
    while True:
        if answered and not is_stale and _read(store, "published") == answered:
            entries = _read(store, "entries")
            if rank < len(entries) and entries[rank][0] == entry[0]:
                store.add(f"readers/{answered}", 1)
                return entries
            is_stale = True
        if (question := _read(store, "question")) != answered:
            answered, is_stale = question, False
            store.set(f"answer/{rank}", json.dumps([question, entry]))
        pause()
