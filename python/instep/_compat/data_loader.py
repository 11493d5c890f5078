"""What the sampler needs of ``DataLoader``, whose workers read ahead of the loop."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

from torch.utils.data import dataloader


def delivered_by(caller: FrameType) -> Callable[[], int] | None:
    """If a loader with workers draws indices there: counts the batches that it has handed on."""
    iterator = caller.f_locals.get("self")
    if not isinstance(iterator, dataloader._MultiProcessingDataLoaderIter):
        return None
    # Not the iterator itself, since dropping that is what ends its workers.
    attributes = vars(iterator)
    return lambda: int(attributes["_num_yielded"])
