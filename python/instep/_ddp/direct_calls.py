"""Bucket assignment and verification, called directly."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep import _C
from instep._comm import groups
from instep._comm.all_gather import all_gather
from instep._comm.check_in import StoreCheckIn
from instep._ddp.tracker import Named, synced_buffers, synced_params
from instep._logger import Logger, adapt_logger, handle_of, printable, raise_logged

_AnyLogger = Logger | c10d.Logger | logging.Logger | None


def compute_bucket_assignment_by_size(
    tensors: Sequence[torch.Tensor],
    bucket_size: Sequence[int],
    expect_sparse_gradient: Sequence[bool] = (),
    tensor_indices: Sequence[int] = (),
    logger: _AnyLogger = None,
) -> tuple[list[list[int]], list[int]]:
    """Group tensors into buckets, exactly as torch does. Needs no process group.

    A bucket holds one dtype on one device, and closes once it reaches its limit in bytes.

    Args:
        tensors: Dense tensors, in the order to fill buckets in.
        bucket_size: Successive limits for each dtype and device. The last repeats.
        expect_sparse_gradient: For each tensor, whether it gets a bucket of its own.
        tensor_indices: What to call each tensor, in the result and in ``expect_sparse_gradient``.
            With these, buckets come in the order they closed; without, by their first tensor.
        logger: Receives any error before it is raised.

    Returns:
        The buckets, as lists of indices, and the limit that applied to each.
    """
    log = adapt_logger(logger)
    try:
        return _C.assign(
            tuple(tensors), bucket_size, expect_sparse_gradient, tensor_indices, handle_of(log)
        )
    except TypeError:
        pass  # pybind11's message would print every tensor
    raise_logged(
        log,
        TypeError(
            "tensors must be a list of tensors, bucket_size and tensor_indices lists of 64-bit "
            "integers, and expect_sparse_gradient a list of booleans."
        ),
    )


def verify_params_across_processes(
    process_group: dist.ProcessGroup | None,
    params: torch.nn.Module
    | Mapping[str, torch.Tensor]
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]],
    logger: _AnyLogger = None,
) -> None:
    """Check that all ranks hold tensors of the same count, order, shape, dtype and so on.

    Values are not compared. Every rank of the group must call this.

    Args:
        process_group: The ranks to compare, or None for the default group.
        params: Tensors, named tensors, or a module, whose buffers are then compared too.
        logger: Receives any error before it is raised.

    Raises:
        MismatchError: On every rank, with the same message. The group stays usable.
    """
    log = adapt_logger(logger)
    if isinstance(params, torch.nn.Module):
        ignored = set(getattr(params, "_ddp_params_and_buffers_to_ignore", ()))
        _verify(process_group, synced_params(params, ignored), synced_buffers(params, ignored), log)
    else:
        _verify(process_group, _with_names(params, log), [], log)


def verify_model_across_ranks(
    process_group: dist.ProcessGroup | None,
    replicas: Iterable[Iterable[torch.Tensor]],
    logger: _AnyLogger = None,
) -> None:
    """:func:`verify_params_across_processes` for a list of replicas, each a list of tensors."""
    log = adapt_logger(logger)
    lists = [_with_names(replica, log) for replica in replicas]
    named = [
        (f"replica {r}, parameter {i}" if len(lists) > 1 else name, tensor)
        for r, tensors in enumerate(lists)
        for i, (name, tensor) in enumerate(tensors)
    ]
    _verify(process_group, named, [], log)


def _with_names(params: object, log: Logger) -> Named:
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise_logged(log, TypeError(f"expected a list of tensors, not {type(params).__name__}."))
    named: Named = []
    for item in params.items() if isinstance(params, Mapping) else params:
        match item:
            case torch.Tensor():
                named.append(("", item))
            case (str(name), torch.Tensor() as tensor):
                named.append((name, tensor))
            case _:
                raise_logged(
                    log,
                    TypeError(
                        f"item {len(named)} is a {type(item).__name__}, not a tensor or a "
                        "(name, tensor) pair."
                    ),
                )
    return named


def _verify(group: dist.ProcessGroup | None, params: Named, buffers: Named, log: Logger) -> None:
    group = groups.resolve(group, log)
    device = groups.device_for_messages(group, params[0][1].device if params else None)
    with StoreCheckIn(group, "the verification of the model", log) as check_in:
        if not groups.carries_cpu(group):  # so that a rank that is missing can be named
            all_gather(group, None, check_in)
        params, buffers = ([(printable(n), t) for n, t in named] for named in (params, buffers))
        _C.verify(group, device, params, buffers, check_in, handle_of(log))
