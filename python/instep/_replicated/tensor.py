"""The subclass, and the rule that decides which results stay in it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DisableTorchFunctionSubclass

from instep import _C
from instep._comm import groups
from instep._compat.dynamo import not_compiled
from instep._logger import Logger
from instep._replicated import comparison, membership, operations, parameters, sharded

_VERSION = 1
# What these return was not computed from the tensor's value, or is somebody else's object.
_NOT_RESULTS = {
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.Tensor.__setitem__,
    *(getattr(torch.Tensor, name).__get__ for name in ("grad", "_grad", "_base")),
}


class ReplicatedTensor(torch.Tensor):
    """A tensor that shares ``data``'s storage, and promises the same value on all ranks.

    Making one communicates nothing; ``validate`` checks the promise. A result is replicated too if
    only replicated tensors and wrappers' parameters went into it, and nothing random.
    """

    __module__ = "instep"  # pickles name the class by it
    _group: membership.Group = None

    @not_compiled
    def __new__(
        cls, data: torch.Tensor | None = None, process_group: dist.ProcessGroup | None = None
    ) -> ReplicatedTensor:
        data = torch.empty(0) if data is None else data
        if not isinstance(data, torch.Tensor) or sharded.is_sharded(data):
            raise TypeError(f"data must be an ordinary tensor, not {type(data).__name__}.")
        group = membership.checked(process_group)
        with DisableTorchFunctionSubclass():
            self = _alias(data)
            if data.is_leaf and self.grad_fn is not None:
                self.retain_grad()  # it stands for a leaf, so programs look for its gradient
        return _promote(self, cls, group)

    def __init__(
        self, data: torch.Tensor | None = None, process_group: dist.ProcessGroup | None = None
    ) -> None:
        pass

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The group whose ranks all have this value."""
        group = membership.current(self._group)
        if isinstance(group, membership.Stored):
            raise _C.Error(
                f"this tensor was saved for {membership.describe(group)}, and this rank is in no "
                "group of those ranks. Make one, or wrap the tensor again with another."
            )
        return groups.resolve(group, Logger())

    def validate(self) -> bool:
        """Returns True if all ranks have the same shape, dtype and values. Every rank must call it.

        Raises:
            ValueError: On every rank, naming those that differ.
        """
        with DisableTorchFunctionSubclass():
            plain = self.detach()
        comparison.require_same(plain, self.process_group, Logger())
        return True

    @classmethod
    @not_compiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NOT_RESULTS:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        tensors = list(operations.tensors_in((args, kwargs)))
        replicas = [tensor for tensor in tensors if isinstance(tensor, ReplicatedTensor)]
        group = _common_group(replicas)
        if any(map(sharded.is_sharded, tensors)):
            return sharded.compute(func, args, kwargs, replicas[0], group)
        if not all(issubclass(kind, ReplicatedTensor) or kind is torch.Tensor for kind in types):
            return func(*_demoted(args), **_demoted(kwargs))  # for the other subclass to handle
        with DisableTorchFunctionSubclass():
            return _run(cls, func, args, kwargs, tensors, group)

    # Storing. The constructor's signature and the state's keys are part of the stored format.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        with DisableTorchFunctionSubclass():
            data = self.detach()
        state = {
            "instep_version": _VERSION,
            "group": membership.pack(self._group),
            "requires_grad": self.requires_grad,
            "attributes": {name: value for name, value in vars(self).items() if name != "_group"},
        }
        return type(self), (data,), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("instep_version")) != _VERSION:
            raise _C.Error(
                f"this ReplicatedTensor was stored in format {version}, and this instep reads "
                f"format {_VERSION}. Upgrade instep."
            )
        vars(self).update(state["attributes"], _group=membership.unpack(state["group"]))
        self.requires_grad_(state["requires_grad"])

    def __deepcopy__(self, memo: dict[int, Any]) -> ReplicatedTensor:
        with DisableTorchFunctionSubclass():
            data = copy.deepcopy(self.detach(), memo).requires_grad_(self.requires_grad)
            if self.is_leaf:
                data.grad = copy.deepcopy(self.grad, memo)
        duplicate = memo[id(self)] = _promote(data, type(self), self._group)
        attributes = {name: value for name, value in vars(self).items() if name != "_group"}
        vars(duplicate).update(copy.deepcopy(attributes, memo))
        return duplicate


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A new, plain tensor with the same storage, through which gradients flow."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.detach()
    return tensor.as_subclass(torch.Tensor) if tensor.layout == torch.strided else tensor.clone()


def _promote(
    fresh: torch.Tensor, kind: type[ReplicatedTensor], group: membership.Group
) -> ReplicatedTensor:
    # as_subclass() would add a node to the graph, and turn every result into a view.
    fresh.__class__ = kind
    assert isinstance(fresh, ReplicatedTensor)
    fresh._group = group
    return fresh


def _demoted(value: Any) -> Any:
    if isinstance(value, ReplicatedTensor):
        return value.as_subclass(torch.Tensor)
    if isinstance(value, dict):
        return {name: _demoted(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and any(True for _ in operations.tensors_in(value)):
        return (list if isinstance(value, list) else tuple)(map(_demoted, value))
    return value


def _common_group(replicas: list[ReplicatedTensor]) -> membership.Group:
    first, *others = [membership.current(replica._group) for replica in replicas] or [None]
    for other in others:
        if other != first:
            raise membership.mismatch(membership.describe(first), membership.describe(other))
    return first


def _counts_as_replicated(tensor: torch.Tensor, group: membership.Group) -> bool:
    if isinstance(tensor, ReplicatedTensor):
        return True
    wrapped_on = parameters.groups_of(tensor)
    if wrapped_on and group not in wrapped_on:
        theirs = f"{membership.describe(wrapped_on[0])}, which is that of the parameter's wrapper"
        raise membership.mismatch(membership.describe(group), theirs)
    return bool(wrapped_on)


def _run(
    kind: type[ReplicatedTensor],
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: list[torch.Tensor],
    group: membership.Group,
) -> Any:
    name = getattr(func, "__name__", "").partition(".")[0]  # torch.ops adds the overload's
    is_replicated = (
        any(isinstance(tensor, ReplicatedTensor) for tensor in tensors)
        and all(_counts_as_replicated(tensor, group) for tensor in tensors)
        and name not in operations.UNINITIALIZED
        and not operations.has_scalar_operand(name, args, kwargs)
    )
    if is_replicated and operations.may_be_random(name):
        before = operations.random_state(tensors[0].device, kwargs)
        result = func(*args, **kwargs)
        after = operations.random_state(tensors[0].device, kwargs)
        is_replicated = all(map(torch.equal, before, after))
    else:
        result = func(*args, **kwargs)

    if is_replicated:
        for output in operations.tensors_in(result):
            if type(output) is torch.Tensor and not any(output is tensor for tensor in tensors):
                _promote(output, kind, group)
    elif isinstance(result, ReplicatedTensor):
        was_written = operations.is_in_place(name) or kwargs.get("inplace") or "out" in kwargs
        # An alias of a leaf that is being trained could not take its place after `p -= step`.
        if was_written and not (result.is_leaf and result.requires_grad):
            return _alias(result)
    return result


sharded.forward_to(ReplicatedTensor)
torch.serialization.add_safe_globals([ReplicatedTensor])
