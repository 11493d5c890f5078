"""What can be known about an optimizer class without being told."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import optim
from torch.utils._pytree import tree_leaves

from instep._tensors import bytes_of, is_dense, to_bytes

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


def check_independent(factory: Factory, groups: Sequence[Any], defaults: Mapping[str, Any]) -> None:
    """Refuses an optimizer in which one tensor's update depends on another's gradient."""
    if _is_torchs(factory):
        return
    if _is_dependent(factory, groups, defaults):
        raise ValueError(
            f"{getattr(_class_of(factory), '__name__', 'this optimizer')} cannot be sharded with "
            "these settings: its update of one parameter depends on the gradients of the others, "
            "as through their norm, and each rank sees only its own. Turn that off "
            "(max_grad_norm=None in timm's Lamb) and call OSS.clip_grad_norm() before the step, "
            "or use it without OSS, under DistributedDataParallel."
        )


def _is_dependent(factory: Factory, groups: Sequence[Any], defaults: Mapping[str, Any]) -> bool:
    """An optimizer that steps in neither trial, or not repeatably, tells nothing."""
    for is_tiny in (True, False):  # one that works in blocks may need a parameter's real shape
        trial = functools.partial(_trial, factory, groups, defaults, is_tiny)
        with contextlib.suppress(Exception):
            small = trial(1e-3)
            return small != trial(30) and small == trial(1e-3)
    return False


def _trial(
    factory: Factory,
    groups: Sequence[Any],
    defaults: Mapping[str, Any],
    is_tiny: bool,
    scale: float,
) -> list[object]:
    """Steps two tensors a group, and describes the first. The second's gradient is scaled."""

    def make(like: torch.Tensor, phase: float) -> torch.Tensor:
        shape = torch.Size([2] * like.dim()) if is_tiny else like.shape
        values = torch.arange(shape.numel(), device="cpu").add(phase).cos()
        return values.view(shape).to(like.device, like.dtype)

    likes = [(settings_of(group), group["params"][0]) for group in groups if group["params"]]
    pairs = [[torch.nn.Parameter(make(like, phase)) for phase in (0, 1)] for _, like in likes]
    devices = {like.device for _, like in likes if not like.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([d.index for d in devices], device_type=kind))
        stack.callback(random.setstate, random.getstate())
        trial = factory(
            [
                {**copy.deepcopy(own), "params": pair}
                for (own, _), pair in zip(likes, pairs, strict=True)
            ],
            **copy.deepcopy(defaults),
        )
        getattr(trial, "train", bool)()  # which a schedule-free optimizer asks for
        for step in range(1, 4):
            for watched, other in pairs:
                watched.grad = make(watched, step) / 100
                other.grad = make(other, -step) * scale**step
            trial.step()
    found = [[watched, trial.state.get(watched)] for watched, _ in pairs]
    leaves = tree_leaves([found, list(map(settings_of, trial.param_groups))])
    tensors = [to_bytes(bytes_of(leaf).cpu()) for leaf in leaves if is_dense(leaf)]
    return [*tensors, *(repr(leaf) for leaf in leaves if isinstance(leaf, float))]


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
