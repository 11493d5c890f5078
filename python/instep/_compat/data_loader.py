"""What the sampler needs of ``DataLoader``, whose workers read ahead of the loop."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils.data import dataloader


def follow_deliveries(
    caller: FrameType, on_batch: Callable[[], None], on_end: Callable[[], object]
) -> bool:
    """If a loader with workers draws indices there: reports each batch that it hands on."""
    iterator: Any = caller.f_locals.get("self")
    if not isinstance(iterator, dataloader._BaseDataLoaderIter) or not iterator._num_workers:
        return False
    # Not the iterator itself, since dropping that is what ends its workers.
    reference, fetch = weakref.ref(iterator), type(iterator)._next_data

    def fetch_and_report() -> Any:
        try:
            batch: object = fetch(reference())  # type: ignore[arg-type]
        except StopIteration:
            end()
            raise
        on_batch()
        return batch

    if (earlier := vars(iterator).get("_instep_end")) is not None:  # persistent workers' last pass
        earlier()
    end = weakref.finalize(iterator, on_end)
    vars(iterator).update(_next_data=fetch_and_report, _instep_end=end)
    return True
