"""What can be known about an optimizer class without being told."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import optim

Factory = Callable[..., optim.Optimizer]

# Exactly these classes: a subclass may look at a tensor as a whole.
_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_ON_THE_CPU = ("fused", "foreach", "capturable")


def _class_of(factory: Factory) -> Any:
    return _class_of(factory.func) if isinstance(factory, functools.partial) else factory


def _is_torchs(factory: Factory) -> bool:
    return f"{getattr(_class_of(factory), '__module__', '')}.".startswith("torch.optim.")


def is_elementwise(factory: Factory) -> bool:
    return _class_of(factory) in _ELEMENTWISE


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def check_arguments(factory: Factory, groups: Sequence[Any], defaults: Mapping[str, Any]) -> None:
    """Have every rank hear the objections to any parameter, and not only the rank that owns it."""
    if not callable(factory):
        raise TypeError(
            "optim must be an optimizer class, like torch.optim.AdamW, not "
            f"{type(factory).__name__}."
        )
    if _is_torchs(factory):
        meta_groups = [
            {**group, "params": [torch.empty_like(p, device="meta") for p in group["params"]]}
            for group in groups
        ]
        factory(meta_groups, **defaults)


def check_shardable(inner: object) -> None:
    name = type(inner).__name__
    if not isinstance(inner, optim.Optimizer):
        raise TypeError(f"optim must make a torch.optim.Optimizer, and made a {name}.")
    closure = inspect.signature(inner.step).parameters.get("closure")
    if isinstance(inner, optim.LBFGS) or (closure and closure.default is closure.empty):
        raise ValueError(
            f"{name} cannot be sharded: its step looks at all parameters together and evaluates "
            "the loss again, while each rank updates only its own. Use it without OSS, under "
            "DistributedDataParallel."
        )


def state_shapes(
    factory: Factory, settings: Mapping[str, Any], dims: int
) -> dict[str, tuple[bool, ...]]:
    """The tensors that it keeps for a parameter, and which of their dimensions are the parameter's.

    Found by taking a step on a tiny one, for torch's own classes. Otherwise nothing is known.
    """
    if not _is_torchs(factory):
        return {}
    tiny = torch.ones([2] * dims)
    tiny.grad = tiny.to_sparse() if _class_of(factory) is optim.SparseAdam else tiny.clone()
    plain = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in settings.items()}
    plain.update((key, False) for key in _ON_THE_CPU if key in settings)
    probe = factory([{**plain, "params": [tiny]}])
    probe.step()
    return {
        key: tuple(size == 2 for size in value.shape)
        for key, value in probe.state[tiny].items()
        if isinstance(value, torch.Tensor)
    }
