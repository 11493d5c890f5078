"""Checks the constructor's arguments, and turns them into the wrapper's attributes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from instep import _C
from instep._comm import groups
from instep._logger import Logger, raise_logged

_MIB = 1 << 20
# torch's. A small first bucket gets communication going early.
DEFAULT_LIMITS = (1 * _MIB, 25 * _MIB)
# On the CPU a bucket costs next to nothing, and small ones leave less to do after backward.
CPU_LIMITS = (1 * _MIB, 4 * _MIB)


def process_group(group: object, mesh: Any, module: nn.Module, log: Logger) -> dist.ProcessGroup:
    if mesh is None:
        return groups.resolve(group, log)
    if group is not None:
        raise_logged(log, _C.Error("Cannot specify both process_group and device_mesh arguments."))
    if mesh.ndim != 1:
        raise_logged(
            log,
            _C.Error(
                f"Only 1D device mesh is supported, and this one has {mesh.ndim} dimensions. "
                'Pass its data-parallel slice, like mesh["dp"].'
            ),
        )
    if mesh._get_root_mesh() != mesh:
        # With tensor parallelism, what is replicated is each DTensor's local part.
        from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

        _pre_dp_module_transform(module)
    return groups.resolve(mesh.get_group(0), log)


def bucket_limits(cap_mb: float | None, cap_mb_list: Sequence[float] | None) -> list[int]:
    """In bytes. Empty if the user left the choice to instep."""
    caps = list(cap_mb_list or ([] if cap_mb is None else [cap_mb]))
    for cap in caps:
        if not (isinstance(cap, int | float) and 0 <= cap < math.inf):
            name = "bucket_cap_mb_list" if cap_mb_list else "bucket_cap_mb"
            raise ValueError(f"{name} needs sizes in MiB that are not negative, and has {cap!r}.")
    return [min(int(cap * _MIB), 1 << 62) for cap in caps]


def buffer_policy(broadcast: bool | None, forward_sync: bool | None) -> tuple[bool, bool]:
    """Whether buffers are synchronised at the start, and during training."""
    if broadcast is not None and hasattr(nn.parallel.DistributedDataParallel, "broadcast_buffers"):
        # Only where torch has deprecated it too, which is where it became a property.
        warnings.warn(
            "broadcast_buffers is deprecated in favour of forward_sync_buffers, which wins if both "
            "are given. Only broadcast_buffers=False also leaves buffers alone at the start.",
            FutureWarning,
            stacklevel=3,
        )
    if forward_sync is not None:
        return True, bool(forward_sync)
    return (True, True) if broadcast is None else (bool(broadcast), bool(broadcast))


def delayed_params(named: Any, trigger: object) -> list[torch.Tensor]:
    if (named is None) != (trigger is None):
        raise ValueError(
            "delay_all_reduce_named_params and param_to_hook_all_reduce "
            "need to be set at the same time."
        )
    return [param for _, param in named or ()]


def check_initialized(params: Sequence[tuple[str, torch.Tensor]]) -> None:
    for name, param in params:
        if nn.parameter.is_lazy(param):
            raise _C.Error(
                f"the module has uninitialized parameters, {name} among them. "
                "Run one forward before wrapping it."
            )


def devices(
    device_ids: Sequence[Any] | None, output_device: Any, used: set[torch.device]
) -> tuple[list[int] | None, int | None]:
    """``device_ids`` and ``output_device`` as indices."""
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    if not device_ids and not output_device:
        return None, None
    if not device_ids or len(used) > 1 or all(device.type == "cpu" for device in used):
        raise ValueError(
            "device_ids and output_device are for a module on one accelerator, and this one is on "
            f"{', '.join(sorted(map(str, used)))}. Leave them out."
        )
    first = torch._utils._get_device_index(device_ids[0], optional=True)
    if output_device is None:
        return [first], first
    return [first], torch._utils._get_device_index(output_device, optional=True)
