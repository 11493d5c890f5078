"""The linear maps that all the collectives and their gradients are made of.

Each takes one flat tensor from every rank and gives one back. They use only the c10d calls that
Gloo, NCCL and instep's backend all have, and move bytes wherever nothing is added.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep import _C
from instep._collectives import private
from instep._comm.check_in import StoreCheckIn
from instep._logger import Logger

# torch 2.13 renamed these two.
gather_evenly: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_sums = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_ADJOINTS = {
    "broadcast": "reduce",
    "reduce": "broadcast",
    "all_reduce": "all_reduce",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_to_all": "all_to_all",
}


class Route(NamedTuple):
    """``sent`` and ``received`` count elements, and add up to the input's and the output's."""

    kind: str
    sent: list[int]
    received: list[int]
    root: int = 0  # within the group

    def adjoint(self) -> Route:
        """The route that the gradient takes."""
        return Route(_ADJOINTS[self.kind], self.received, self.sent, self.root)


class _OnGroup:
    """The methods of a communicator that the maps use, on the user's own group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        dist.broadcast(tensor, group=self._group, group_src=root)

    def sum(self, tensor: torch.Tensor, root: int | None) -> None:
        if root is None:
            dist.all_reduce(tensor, group=self._group)
        else:
            dist.reduce(tensor, group=self._group, group_dst=root)

    def all_gather(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        gather_evenly(output, tensor, group=self._group)

    def reduce_scatter(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        _scatter_sums(output, tensor, group=self._group)


def _carrier(flat: torch.Tensor, group: dist.ProcessGroup) -> _C.Communicator | _OnGroup:
    communicator = private.by_group.get(group)
    return communicator.comm if communicator and flat.is_cpu else _OnGroup(group)


@contextlib.contextmanager
def naming_lost_ranks(group: dist.ProcessGroup, device: torch.device, what: str) -> Iterator[None]:
    """Gloo reports a lost rank by its address at best."""
    try:
        yield
    except RuntimeError as error:
        is_loss = "gloo/transport" in str(error) and not isinstance(error, _C.Error)
        if is_loss and private.is_gloo(group, device):
            StoreCheckIn(group, what, Logger()).failed(str(error))
        raise


def run(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns a new tensor, and leaves ``flat`` as it is."""
    flat = flat.detach().resolve_conj().resolve_neg()
    if type(flat) is not torch.Tensor and flat.is_cpu:  # which may have no memory of its own
        flat = _copy(flat)
    elif flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    with naming_lost_ranks(group, flat.device, route.kind):
        return _MAPS[route.kind](flat, route, group)


def _empty(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.empty(count, dtype=like.dtype, device=like.device)


def _copy(flat: torch.Tensor) -> torch.Tensor:
    return _empty(flat, len(flat)).copy_(flat)  # clone() would keep a subclass


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8)


def _reals(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(flat.dtype.to_real())


def _broadcast(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    result = _copy(flat) if group.rank() == route.root else _empty(flat, route.received[0])
    _carrier(flat, group).broadcast(_bytes(result), route.root)
    return result


def _reduce(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    result = _copy(flat)
    _carrier(flat, group).sum(_reals(result), route.root)
    return result if group.rank() == route.root else _empty(flat, 0)


def _all_reduce(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    result = _copy(flat)
    _carrier(flat, group).sum(_reals(result), None)
    return result


def _padded(parts: list[torch.Tensor], longest: int) -> torch.Tensor:
    padding = _empty(parts[0], longest).zero_()
    return torch.cat([piece for part in parts for piece in (part, padding[len(part) :])])


def _all_gather(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    longest = max(route.received)
    result = _empty(flat, longest * group.size())
    if longest:
        mine = flat if len(flat) == longest else _padded([flat], longest)
        _carrier(flat, group).all_gather(_bytes(result), _bytes(mine))
    if min(route.received) == longest:
        return result
    return torch.cat(
        [row[:n] for row, n in zip(result.split(longest), route.received, strict=True)]
    )


def _reduce_scatter(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    longest = max(route.sent)
    result = _empty(flat, longest)
    if min(route.sent) != longest:
        flat = _padded(list(flat.split_with_sizes(route.sent)), longest)
    if longest:
        _carrier(flat, group).reduce_scatter(_reals(result), _reals(flat))
    return result.resize_(route.received[0])


def _all_to_all(flat: torch.Tensor, route: Route, group: dist.ProcessGroup) -> torch.Tensor:
    result = _empty(flat, sum(route.received))
    received, sent = ([n * flat.itemsize for n in side] for side in (route.received, route.sent))
    communicator = private.by_group.get(group)
    if communicator and communicator.is_on_one_host and flat.is_cpu:
        communicator.comm.all_to_all(_bytes(result), _bytes(flat), sent)
    else:
        dist.all_to_all_single(_bytes(result), _bytes(flat), received, sent, group=group)
    return result


_MAPS = {
    "broadcast": _broadcast,
    "reduce": _reduce,
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}
