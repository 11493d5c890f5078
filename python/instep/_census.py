"""The wrappers of this process, for the features that look at them from outside."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instep._ddp import DistributedDataParallel

alive: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
total = 0


def count(wrapper: DistributedDataParallel) -> None:
    global total
    alive.add(wrapper)
    total += 1
