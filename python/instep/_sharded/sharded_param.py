"""One parameter of a sharded optimizer, and this rank's shard of it."""

from __future__ import annotations

from typing import Any

import torch

from instep import _C
from instep._sharded.partition import ShardRange
from instep._sharded.sharded_grad import ShardedGrad


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its dimensions from the outermost in, or None if it does not fill one block of memory."""
    if tensor.layout != torch.strided:
        return None
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
    return order if tensor.permute(order).is_contiguous() else None


def _form_of(param: torch.Tensor) -> tuple[Any, ...]:
    return param.shape, param.dtype, param.device, param.stride()


class ShardedParam(_C.ShardedParamBase):
    """``own`` is what the inner optimizer updates: the parameter, a flat view of it, or None."""

    order: tuple[int, ...]
    flat: torch.Tensor  # the parameter's memory, as `flatten` gives it

    def __init__(self, param: torch.Tensor, name: str, ranges: tuple[ShardRange, ...], rank: int):
        super().__init__()
        self.param = param
        self.name = name
        self.ranges = ranges
        self.own_range = next((one for one in ranges if one.owner == rank), None)
        self.is_split = len(ranges) > 1
        self.own = None if self.own_range is None else param
        if self.is_split and self.own is not None:
            self.own = torch.empty(0, device=param.device)
            self.own.grad_dtype = None  # any, as the parameter's may be
        self.placeholder: ShardedGrad | None = None
        # What rounding to float16 took from this rank's shard.
        self.remainder: torch.Tensor | None = None
        self._form: tuple[Any, ...] = ()
        self._rank = rank
        self.refresh(has_state=False)

    def refresh(self, has_state: bool) -> None:
        """Catch up with the parameter, which may have been moved, cast or given other memory."""
        param = self.param
        form = _form_of(param)
        order = memory_order(param)
        if self._form and (
            param.shape != self._form[0]
            or (self.is_split and (order is None or (has_state and order != self.order)))
        ):
            raise _C.Error(
                f"{self.name} changed its shape or memory format after OSS shared it out. Make a "
                "new OSS, and load the old one's state dict into it."
            )
        if form != self._form:
            self.placeholder = self.remainder = None
        self._form = form
        self.order = order or tuple(range(param.dim()))
        self.flat = self.flatten(param.detach())
        if self.is_split and self.own is not None:
            self.own.data = self.mine_of(param.detach())
        self.track(param, self.own, self.flat, self.ranges, self._rank)

    def flatten(self, whole: torch.Tensor) -> torch.Tensor:
        """A tensor of the parameter's shape, in the order that the ranges count.

        It is a view if it has the parameter's layout too. Unless split, it keeps its shape.
        """
        if not self.is_split:
            return whole
        dense = whole if whole.layout == torch.strided else whole.to_dense()
        return dense.permute(self.order).reshape(-1)

    def cut(self, whole: torch.Tensor, where: ShardRange) -> torch.Tensor:
        """One range of a tensor of the parameter's shape."""
        return self.range_of(self.flatten(whole), where)

    def range_of(self, flat: torch.Tensor, where: ShardRange) -> torch.Tensor:
        return flat.narrow(0, where.start, where.length) if self.is_split else flat

    def mine_of(self, whole: torch.Tensor) -> torch.Tensor:
        assert self.own_range is not None
        return self.cut(whole, self.own_range)

    def new_whole(self, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        """Uninitialised, in the parameter's shape and memory order."""
        return torch.empty_permuted(self.param.shape, self.order, dtype=dtype, device=device)

    def describe(self) -> str:
        owners = _C.name_ranks([one.owner for one in self.ranges])
        dtype = str(self.param.dtype).removeprefix("torch.")
        order = "" if self.param.is_contiguous() else f" with strides {list(self.param.stride())}"
        return f"{dtype} {list(self.param.shape)}{order}, owned by {owners}"
