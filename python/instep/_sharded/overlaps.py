"""Parameters that share memory, as tied weights do after ``load_state_dict(assign=True)``.

Each one's update changes the other, so one rank must own them all, and whole.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from instep import _C
from instep._sharded.sharded_param import ShardedParam, memory_order


def overlapping_sets(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """All indices, with those of tensors that overlap in one list. Addresses decide no order."""
    sets: list[list[int]] = []
    extents = []
    for index, tensor in enumerate(tensors):
        if memory_order(tensor) is not None and tensor.numel() and tensor.data_ptr():
            extents.append((str(tensor.device), tensor.data_ptr(), index))
        else:
            sets.append([index])
    reached = "", 0
    for device, start, index in sorted(extents):
        if (device, start) >= reached:
            sets.append([])
        sets[-1].append(index)
        reached = max(reached, (device, start + tensors[index].nbytes))
    return sorted(map(sorted, sets))


def refuse_overlaps(assigned: Sequence[ShardedParam], new: Sequence[torch.Tensor] = ()) -> None:
    """For overlaps that came about after ``assigned`` were given their owners."""
    for indices in overlapping_sets([*(sharded.param for sharded in assigned), *new]):
        old = [assigned[index] for index in indices if index < len(assigned)]
        owners = {one.owner for sharded in old for one in sharded.ranges}
        if old and len(indices) > 1 and (len(owners) > 1 or len(old) < len(indices)):
            other = old[1].name if len(old) == len(indices) else "a parameter of the new group"
            raise _C.Error(
                f"{old[0].name} shares memory with {other}, and did not when OSS shared it out. "
                "Make a new OSS with both, and load the old one's state dict into it."
            )
