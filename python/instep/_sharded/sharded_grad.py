"""What ``.grad`` is when a rank holds only its own part of the gradient."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from instep import _C

if TYPE_CHECKING:
    from instep._sharded.optimizer import OSS
    from instep._sharded.sharded_param import Member

aten = torch.ops.aten
# In place and element by element, so that each rank can do its own part. Their other arguments must
# be single numbers.
_SCALINGS = {"mul_", "div_", "neg_"}
_EDITS = {"clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "fill_", "zero_", *_SCALINGS}
_ADDITIONS = {"add_": 1, "sub_": -1}


class StandIn(torch.Tensor):
    """Has the gradient's shape, and does what can be done on a part. Anything else raises.

    The gradient is ``shard.part`` over all ranks, plus ``shard.rest``: whatever whole tensors have
    been added on this rank since the last reduction.
    """

    shard: _C.Shard
    number: int  # of its parameter, in the optimizer
    optimizer: weakref.ref[OSS]

    @staticmethod
    def __new__(cls, like: torch.Tensor, dtype: torch.dtype, device: Any = None) -> StandIn:
        return torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            dtype=dtype,
            device=device or like.device,
            storage_size=0,
        )

    @classmethod
    def of(cls, member: Member, index: int, optimizer: OSS) -> StandIn:
        param = member.param
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        self = cls(param, dtype)
        start, length = member.piece[1:] if member.piece else (0, 0)
        part = torch.empty(length, dtype=dtype, device=param.device)
        if member.piece and not member.is_split:
            part = member.new_whole(dtype, param.device)
        self.shard = _C.Shard(member.pieces, start, part)
        self.number, self.optimizer = index, weakref.ref(optimizer)
        return self

    def take_over(self, old: StandIn) -> None:
        """Hold what ``old`` did, before the parameter was cast or moved."""
        self.shard.part.copy_(old.shard.part)
        if old.shard.rest is not None:
            self._add(old.shard.rest.to(self.device, self.dtype), 1)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {list(self.shape)}, {self.shard.part.numel()} elements here>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name, first = op.overloadpacket.__name__, args[0]
        if name in ("detach", "alias"):
            twin = cls(first, first.dtype)
            vars(twin).update(vars(first))
            return return_and_correct_aliasing(op, args, kwargs, twin)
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
        """This rank's piece of the gradient, shaped as the inner optimizer's parameter is."""
        part, rest, member = self.shard.part, self.shard.rest, self._member()
        return part if rest is None or member.piece is None else part + member.mine_of(rest)

    def edit(self, name: str, *args: Any, **kwargs: Any) -> None:
        shard = self.shard
        if shard.rest is not None and name in _SCALINGS:
            getattr(shard.rest, name)(*args, **kwargs)
        elif shard.rest is not None:
            self.settle()
        getattr(shard.part, name)(*args, **kwargs)
        if (optimizer := self.optimizer()) is not None:
            optimizer._briefer.note_edit(self.number, name, args, kwargs)

    def settle(self) -> None:
        """Leave all of this rank's piece in the part."""
        if self.shard.rest is not None:
            self.shard.part.copy_(self.value())
            self.shard.rest = None

    def _converted(self, dtype: torch.dtype | None, device: torch.device | None) -> StandIn:
        twin = StandIn(self, dtype or self.dtype, device)
        vars(twin).update(vars(self))
        twin.shard = _C.Shard([], 0, self.value().to(twin.device, twin.dtype, copy=True))
        return twin

    def _add(self, other: Any, alpha: Any) -> None:
        if self.shard.rest is None:
            self.shard.rest = self._member().new_whole(self.dtype, self.device).zero_()
        self.shard.rest.add_(other, alpha=alpha)

    def _whole(self, operation: str) -> torch.Tensor:
        if self.shard.part.numel() != self.numel():
            raise self._refusal(operation)
        return self.value()

    def _member(self) -> Member:
        if (optimizer := self.optimizer()) is None:
            raise _C.Error("the OSS that this gradient was sharded for is gone. Call zero_grad().")
        return optimizer._members[self.number]

    def _refusal(self, operation: str) -> _C.Error:
        held = f"{self.shard.part.numel()} of the {self.numel()} elements"
        name = self._member().name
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
    """GradScaler's check. What any rank finds in its parts, all must find."""
    if whole := [gradient for gradient in gradients if not isinstance(gradient, StandIn)]:
        torch._amp_foreach_non_finite_check_and_unscale_(whole, found_inf, inverse)
    indices = collections.defaultdict(list)
    for gradient in gradients:
        if isinstance(gradient, StandIn):
            gradient._member()
            indices[gradient.optimizer()].append(gradient.number)
    for optimizer, chosen in indices.items():
        assert optimizer is not None
        if optimizer._perform("unscale", chosen, own=inverse.item()):
            found_inf.fill_(1)
