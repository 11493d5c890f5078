"""Which group a tensor is replicated over."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.distributed as dist

from instep import _C
from instep._comm import groups


class Stored(NamedTuple):
    """A subgroup that a loaded tensor names. It need not exist yet."""

    name: str
    ranks: list[int]


# None is the default group, and an integer is what ``new_group`` gives the ranks outside it.
Group = dist.ProcessGroup | Stored | int | None


def checked(group: object) -> Group:
    is_outside = type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER
    if not (group is None or is_outside or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a ProcessGroup, not {type(group).__name__}.")
    return None if group is dist.group.WORLD else group  # type: ignore[return-value]


def current(group: Group) -> Group:
    """The form in which equal groups compare equal."""
    if isinstance(group, Stored):
        alike = [g for g in groups.all_groups() if dist.get_process_group_ranks(g) == group.ranks]
        name = group.name
        group = min(alike, key=lambda found: found.group_name != name, default=group)
    return None if group is dist.group.WORLD else group


def ranks_of(group: Group) -> list[int]:
    if isinstance(group, int):
        return []
    if isinstance(group, Stored):
        return group.ranks
    return dist.get_process_group_ranks(group)


def describe(group: Group) -> str:
    if group is None:
        return "the default group"
    if isinstance(group, int):
        return "a group that this rank is not in"
    name = group.name if isinstance(group, Stored) else group.group_name
    return f"group {name!r} ({_C.name_ranks(sorted(ranks_of(group)))})"


def mismatch(one: str, other: str) -> RuntimeError:
    return _C.Error(
        "the tensors of an operation must be in the same process group, and these are over "
        f"{one} and {other}. Use as_subclass(torch.Tensor) to drop a tensor's promise."
    )


def pack(group: Group) -> Any:
    """As plain data."""
    if group is None or isinstance(group, int):
        return group
    return list(group) if isinstance(group, Stored) else [str(group.group_name), ranks_of(group)]


def unpack(packed: Any) -> Group:
    return Stored(*packed) if isinstance(packed, list) else checked(packed)
