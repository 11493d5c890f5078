"""What ``.grad`` is when a rank holds only its own shard of the gradient."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from instep import _C
from instep._sharded.partition import ShardRange

aten = torch.ops.aten
# In place and element by element, so that each rank can do its own shard. Their other arguments
# must be single numbers.
_SCALINGS = {"mul_", "div_", "neg_"}
_EDITS = {"clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "fill_", "zero_", *_SCALINGS}
_ADDITIONS = {"add_": 1, "sub_": -1}


class ParamLayout(Protocol):
    """What a ShardedGrad needs of its ShardedParam."""

    name: str
    param: torch.Tensor
    ranges: tuple[ShardRange, ...]
    own_range: ShardRange | None
    is_split: bool

    def mine_of(self, whole: torch.Tensor) -> torch.Tensor: ...
    def new_whole(self, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor: ...


class GradientOwner(Protocol):
    """What a ShardedGrad needs of its optimizer. An index is a parameter's place there."""

    def layout_of(self, index: int) -> ParamLayout: ...
    def note_edit(self, index: int, name: str, args: Any, kwargs: Any) -> None: ...
    def unscale(self, indices: list[int], inverse: float) -> bool: ...


class ShardedGrad(torch.Tensor):
    """A placeholder with the gradient's shape. It does what can be done on a shard, or raises.

    The gradient is ``shard.local_shard`` over all ranks, plus ``shard.unreduced``: the whole
    tensors that have been added on this rank since the last reduction.
    """

    shard: _C.GradShard
    number: int  # of its parameter, in the optimizer
    optimizer: weakref.ref[GradientOwner]

    @staticmethod
    def __new__(cls, like: torch.Tensor, dtype: torch.dtype, device: Any = None) -> ShardedGrad:
        return torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            dtype=dtype,
            device=device or like.device,
            storage_size=0,
        )

    @classmethod
    def of(cls, index: int, optimizer: GradientOwner) -> ShardedGrad:
        sharded = optimizer.layout_of(index)
        param = sharded.param
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        self = cls(param, dtype)
        start, length = sharded.own_range[1:] if sharded.own_range else (0, 0)
        part = torch.empty(length, dtype=dtype, device=param.device)
        if sharded.own_range and not sharded.is_split:
            part = sharded.new_whole(dtype, param.device)
        self.shard = _C.GradShard(sharded.ranges, start, part)
        self.number, self.optimizer = index, weakref.ref(optimizer)
        return self

    def take_over(self, old: ShardedGrad) -> None:
        """Hold what ``old`` did, before the parameter was cast or moved."""
        self.shard.local_shard.copy_(old.shard.local_shard)
        if old.shard.unreduced is not None:
            self._add(old.shard.unreduced.to(self.device, self.dtype), 1)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        here = self.shard.local_shard.numel()
        return f"<gradient of shape {list(self.shape)}, {here} elements here>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name, first = op.overloadpacket.__name__, args[0]
        if name in ("detach", "alias"):
            result = cls(first, first.dtype)
            vars(result).update(vars(first))
            return return_and_correct_aliasing(op, args, kwargs, result)
        if name == "_to_copy":  # as Module.to() does
            return first._converted(kwargs.get("dtype"), kwargs.get("device"))
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(*args)
        if name.removeprefix("_foreach_") in (_EDITS | _ADDITIONS.keys()) - {name}:
            return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
        if isinstance(first, cls) and not any(isinstance(other, cls) for other in args[1:]):
            if name in _EDITS and all(map(_is_number, args[1:])):
                first.edit(name, *args[1:], **kwargs)
                return first
            if name in _ADDITIONS:
                first._add(args[1], _ADDITIONS[name] * kwargs.get("alpha", 1))
                return first
        if not op._schema.is_mutable or not isinstance(first, cls | list):
            args, kwargs = tree_map_only(cls, lambda t: t._whole(name), (args, kwargs))
            return op(*args, **kwargs)
        raise first._refusal(name) if isinstance(first, cls) else _C.Error(_ADVICE)

    def value(self) -> torch.Tensor:
        """This rank's shard of the gradient, shaped as the inner optimizer's parameter is."""
        part, rest, sharded = (
            self.shard.local_shard,
            self.shard.unreduced,
            self.owner().layout_of(self.number),
        )
        return part if rest is None or sharded.own_range is None else part + sharded.mine_of(rest)

    def edit(self, name: str, *args: Any, **kwargs: Any) -> None:
        shard = self.shard
        if shard.unreduced is not None and name in _SCALINGS:
            getattr(shard.unreduced, name)(*args, **kwargs)
        elif shard.unreduced is not None:
            self.fold_unreduced()
        getattr(shard.local_shard, name)(*args, **kwargs)
        if (optimizer := self.optimizer()) is not None:
            optimizer.note_edit(self.number, name, args, kwargs)

    def fold_unreduced(self) -> None:
        """Add the unreduced local gradient into the shard."""
        if self.shard.unreduced is not None:
            self.shard.local_shard.copy_(self.value())
            self.shard.unreduced = None

    def _converted(self, dtype: torch.dtype | None, device: torch.device | None) -> ShardedGrad:
        result = ShardedGrad(self, dtype or self.dtype, device)
        vars(result).update(vars(self))
        result.shard = _C.GradShard([], 0, self.value().to(result.device, result.dtype, copy=True))
        return result

    def _add(self, other: Any, alpha: Any) -> None:
        if self.shard.unreduced is None:
            self.shard.unreduced = (
                self.owner().layout_of(self.number).new_whole(self.dtype, self.device).zero_()
            )
        self.shard.unreduced.add_(other, alpha=alpha)

    def _whole(self, operation: str) -> torch.Tensor:
        if self.shard.local_shard.numel() != self.numel():
            raise self._refusal(operation)
        return self.value()

    def owner(self) -> GradientOwner:
        if (optimizer := self.optimizer()) is None:
            raise _C.Error("the OSS that this gradient was sharded for is gone. Call zero_grad().")
        return optimizer

    def _refusal(self, operation: str) -> _C.Error:
        held = f"{self.shard.local_shard.numel()} of the {self.numel()} elements"
        name = self.owner().layout_of(self.number).name
        return _C.Error(
            f"{operation} needs the whole gradient of {name}, and this rank holds {held}.\n"
            + _ADVICE
        )


_ADVICE = (
    "Under ShardedDataParallel, clip or measure gradients with OSS.clip_grad_norm, on all ranks.\n"
    "They can also be cleared, scaled, clamped and added to, in place."
)


def _is_number(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.dim() == 0 or value.shape == (1,)


def _one_by_one(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    for place, tensor in enumerate(args[0]):
        others = (arg[place] if isinstance(arg, list) else arg for arg in args[1:])
        getattr(tensor, name)(*others, **kwargs)


def _unscale(gradients: list[Any], found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
    """GradScaler's check. What any rank finds in its shards, all must find."""
    if whole := [gradient for gradient in gradients if not isinstance(gradient, ShardedGrad)]:
        torch._amp_foreach_non_finite_check_and_unscale_(whole, found_inf, inverse)
    indices = collections.defaultdict(list)
    for gradient in gradients:
        if isinstance(gradient, ShardedGrad):
            indices[gradient.owner()].append(gradient.number)
    for optimizer, chosen in indices.items():
        if optimizer.unscale(chosen, inverse.item()):
            found_inf.fill_(1)
