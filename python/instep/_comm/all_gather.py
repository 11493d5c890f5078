"""An all-gather of small values that needs nothing but the user's group.

If the group carries only an accelerator's tensors, they go through its store. A first collective on
NCCL blocks the host until every rank has made it, and can be neither interrupted nor explained. The
store may hold keys from before a restart, so each exchange is proved fresh by nonces: rank 0 posts
one, the others answer it, and rank 0 publishes the answers.

Ranks compare their versions of instep this way, so every release must use the same keys.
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
from instep._waiting import poll_watched

_PREFIX = "rendezvous"
_Until = Callable[[Callable[[], Any]], Any]  # polls until the result is true


def all_gather(group: dist.ProcessGroup, mine: object, check_in: StoreCheckIn) -> list[Any]:
    """Every rank's JSON value."""
    if groups.carries_cpu(group):
        return list(map(json.loads, _C.gather(group, json.dumps(mine), check_in)))
    store = groups.bounded_store(group, _PREFIX)
    entry, since = [uuid.uuid4().hex, mine], time.monotonic()

    def until(look: Callable[[], Any]) -> Any:
        return poll_watched(look, check_in, since)

    try:
        if group.rank() == 0:
            entries = _collect(store, group.size(), entry, until)
        else:
            entries = _answer(store, group.rank(), entry, until)
    except dist.DistError as error:
        check_in.failed(str(error))
    return [value for _, value in entries]


def delete_keys(group: dist.ProcessGroup) -> None:
    """Only while no rank is in ``all_gather``."""
    if group.rank() == 0 and not groups.carries_cpu(group):
        answers = (f"answer/{rank}" for rank in range(1, group.size()))
        store = groups.bounded_store(group, _PREFIX)
        groups.delete_keys(store, ["question", "entries", "published", *answers])


def _read(store: c10d.Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


def _collect(store: c10d.Store, size: int, entry: list[Any], until: _Until) -> Any:
    nonce, entries = entry[0], [entry]

    def next_entry() -> Any:
        answer = _read(store, f"answer/{len(entries)}")
        return answer[1] if answer and answer[0] == nonce else None

    store.set("question", json.dumps(nonce))
    while len(entries) < size:
        entries.append(until(next_entry))
    store.set("entries", json.dumps(entries))
    store.set("published", json.dumps(nonce))
    # What they say may be an error that ends this process, and the store with it.
    until(lambda: store.add(f"readers/{nonce}", 0) >= size - 1)
    store.delete_key(f"readers/{nonce}")
    return entries


def _answer(store: c10d.Store, rank: int, entry: list[Any], until: _Until) -> Any:
    answered, is_stale = None, False

    def fresh_entries() -> Any:
        nonlocal answered, is_stale
        if answered and not is_stale and _read(store, "published") == answered:
            entries = _read(store, "entries")
            if rank < len(entries) and entries[rank][0] == entry[0]:
                store.add(f"readers/{answered}", 1)
                return entries
            is_stale = True
        if (question := _read(store, "question")) != answered:
            answered, is_stale = question, False
            store.set(f"answer/{rank}", json.dumps([question, entry]))
        return None

    return until(fresh_entries)
