"""Compares a value between the ranks without a collective, for checks that not all may reach."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from torch._C import _distributed_c10d as c10d

from instep._comm import groups


class StoreComparison:
    """Each rank compares its JSON value with that of the first rank to report.

    No method waits for another rank. Each raises RuntimeError if the store has ended with its rank.
    """

    def __init__(self, store: c10d.Store, name: str, size: int) -> None:
        self._store = c10d.PrefixStore(name, store)
        self._size = size

    def report(self, mine: Any, differences: Callable[[Any, Any], list[str]]) -> bool:
        """True on the last rank to report, if none has found ``differences(mine, first)``."""
        first = json.loads(self._store.compare_set("first", "", json.dumps(mine)))
        if found := differences(mine, first):
            self._store.compare_set("differences", "", json.dumps(found))
        elif self._store.add("alike", 1) == self._size:
            self._store.set("differences", "[]")
            return True
        return False

    def is_decided(self) -> bool:
        return self._store.check(["differences"])

    def differences(self) -> list[str]:
        """The first that any rank has found, once it ``is_decided``."""
        return list(json.loads(self._store.get("differences")))

    def leave(self) -> None:
        """The last rank to do so deletes the keys."""
        if self._store.add("left", 1) == self._size:
            groups.delete_keys(self._store, ["first", "differences", "alike", "left"])
