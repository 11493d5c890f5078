"""Facts about a process group that torch does not offer in public."""

from __future__ import annotations

import contextlib
import datetime
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._logger import Logger, raise_logged

_CPU = torch.device("cpu")
_stores: weakref.WeakKeyDictionary[dist.ProcessGroup, c10d.Store] = weakref.WeakKeyDictionary()


def resolve(group: object, log: Logger) -> dist.ProcessGroup:
    """The group itself, or the default one for None."""
    if group is None:
        try:
            return dist.distributed_c10d._get_default_group()
        except ValueError as error:
            raise_logged(log, error)
    if isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise_logged(
            log, _C.Error("this rank is not a member of the process group that was passed.")
        )
    raise_logged(
        log, TypeError(f"process_group must be a ProcessGroup, not {type(group).__name__}.")
    )


def from_store(
    store: c10d.Store, members: Sequence[int], me: int, timeout: datetime.timedelta
) -> dist.ProcessGroup:
    """A Gloo group that needs no other, in which each member's rank is its place in the list.

    Collective among the members. ``store`` must hold nothing from an earlier group.
    """
    rank, size, kind = members.index(me), len(members), c10d.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(_CPU, kind, dist.ProcessGroupGloo(store, rank, size, timeout))
    return group


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    """None if the group has no backend for that kind of device."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return None


def abort_on(group: dist.ProcessGroup, device: torch.device) -> None:
    """Ends the collectives that wait on the device, and leaves their tensors undefined."""
    with contextlib.suppress(RuntimeError, AttributeError):  # not every backend can
        backend_for(group, device).abort()


def are_alike(first: dist.ProcessGroup, second: dist.ProcessGroup) -> bool:
    """Whether they have the same ranks, in the same order."""
    ranks = dist.get_process_group_ranks
    return first is second or ranks(first) == ranks(second)


def all_groups() -> Collection[dist.ProcessGroup]:
    return dist.distributed_c10d._world.pg_map


def counting_backends(group: dist.ProcessGroup) -> list[Any]:
    """Those of the group's backends that know how many collectives they have issued."""
    found = {}
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            backend = backend_for(group, device)
            backend._get_sequence_number_for_group()
            found[id(backend)] = backend
    return list(found.values())


def is_written_in_python(group: dist.ProcessGroup) -> bool:
    return not group._device_types


def store_of(group: dist.ProcessGroup) -> c10d.Store | None:
    """A group written in Python need not have one."""
    store: c10d.Store | None = group.get_group_store()
    return store


def bounded_store(group: dist.ProcessGroup, prefix: str) -> c10d.Store:
    """A part of the group's store, in which no call outlasts the group's timeout."""
    if group not in _stores:
        if (store := store_of(group)) is None:
            raise dist.DistStoreError("the process group has no store.")
        use_store(group, store)
    return c10d.PrefixStore(prefix, _stores[group])


def use_store(group: dist.ProcessGroup, store: c10d.Store) -> None:
    """From now on, ``bounded_store`` gives parts of this one."""
    _stores[group] = _C.deadline_store("instep", store, timeout_of(group))


def delete_keys(store: c10d.Store, keys: Iterable[str]) -> None:
    with contextlib.suppress(RuntimeError):  # not every store can, and one may end with its rank
        for key in keys:
            store.delete_key(key)


def carries_cpu(group: dist.ProcessGroup) -> bool:
    types = [device.type for device in group._device_types]
    return not types or "cpu" in types


def device_for_messages(group: dist.ProcessGroup, hint: torch.device | None) -> torch.device:
    """Where a tensor must be to travel through the group: the CPU if possible."""
    if carries_cpu(group):
        return _CPU
    types = [device.type for device in group._device_types]
    if hint is not None and hint.type in types:
        return hint
    return group.bound_device_id or torch.device(types[0], torch.accelerator.current_device_index())


def timeout_of(group: dist.ProcessGroup) -> float:
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            if (backend := backend_for(group, device)) is not None:
                return _C.timeout_of(backend)
    return dist.constants.default_pg_timeout.total_seconds()


def carries_cpu_without_gloo(group: dist.ProcessGroup) -> bool:
    """Whether the user chose another backend, such as MPI, for CPU tensors."""
    backend = backend_for(group, _CPU)
    if backend is None:
        return is_written_in_python(group)
    return gloo_devices(group) is None


def gloo_devices(group: dist.ProcessGroup) -> list[Any] | None:
    """The network interfaces that the user chose, for Gloo or for instep's backend."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return list(backend_for(group, _CPU).options._devices)
    return None
