"""Takes this rank's shards out of an ordinary state dict. Every rank checks all of it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import torch

from instep._sharded.optimizer_traits import settings_of, state_shapes
from instep._sharded.scattered import Scattered
from instep._sharded.sharded_param import ShardedParam
from instep._sharded.shards import Shards


def load(shards: Shards, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError('an optimizer\'s state dict has the keys "state" and "param_groups".')
    _check_structure(saved["state"], saved["param_groups"])
    if (theirs := len(saved["param_groups"])) != len(shards.outer.param_groups):
        raise ValueError(
            f"the state dict has {theirs} parameter groups, and this optimizer has "
            f"{len(shards.outer.param_groups)}."
        )
    params = iter(shards.params)
    inner: dict[str, Any] = {"state": {}, "param_groups": []}
    having_state = []
    for number, group in enumerate(shards.outer.param_groups):
        stored = saved["param_groups"][number]
        if len(stored["params"]) != len(group["params"]):
            raise ValueError(
                f"parameter group {number} has {len(stored['params'])} parameters in the state "
                f"dict, and {len(group['params'])} in this optimizer."
            )
        settings = settings_of(group) | copy.deepcopy(settings_of(stored))
        inner["param_groups"].append({**settings, "params": []})
        shapes: dict[int, Any] = {}
        for key in stored["params"]:
            sharded = next(params)
            # torch.distributed.checkpoint puts what is not a tensor under the key as text.
            state = {**saved["state"].get(key, {}), **saved["state"].get(str(key), {})}
            if state:
                if (dims := sharded.param.dim()) not in shapes:
                    shapes[dims] = state_shapes(shards.factory, settings, dims)
                _check(sharded, state, shapes[dims])
                having_state.append(sharded)
            if sharded.own is not None:
                inner["param_groups"][-1]["params"].append(id(sharded))
                if state:
                    inner["state"][id(sharded)] = {k: _own(sharded, k, v) for k, v in state.items()}

    optim = shards.outer.optim
    before = optim.state, optim.param_groups
    try:
        optim.load_state_dict(inner)
    except BaseException:  # torch replaces both before it looks at them
        optim.state, optim.param_groups = before
        raise
    for group, loaded in zip(
        shards.outer.param_groups, shards.outer.optim.param_groups, strict=True
    ):
        group.update(settings_of(loaded))
    shards.outer.state.clear()
    shards.mirror_state(having_state)
    for sharded in shards.params:
        sharded.remainder = None


def _check_structure(state: object, groups: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(v, Mapping) for v in state.values()):
        raise ValueError('"state" must hold a dict for each parameter.')
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Collection)
        for group in groups
    ):
        raise ValueError('"param_groups" must be a list of dicts, each with a list "params".')


def _check(sharded: ShardedParam, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
    for key, dims in shapes.items():
        if key not in state:
            raise ValueError(
                f"the state of {sharded.name} has no {key!r}, only {', '.join(map(repr, state))}. "
                "Was it saved by another kind of optimizer?"
            )
        if state[key] is None and key == "momentum_buffer":  # as older SGDs saved it
            continue
        if not dims and not _is_number(state[key]):
            raise ValueError(f"{key!r} of {sharded.name} must be a number, not {state[key]!r}.")
        if not dims:
            continue
        wanted = [size if own else 1 for size, own in zip(sharded.param.shape, dims, strict=True)]
        if (found := list(getattr(state[key], "shape", ()))) != wanted:
            raise ValueError(
                f"{key!r} of {sharded.name} has shape {found} in the state dict, and must have "
                f"{wanted}. Was it saved from another model, or with parameters in another order?"
            )


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, Number)


def _own(sharded: ShardedParam, key: str, value: Any) -> Any:
    if isinstance(value, Scattered):
        if (shard := value.shard_for(sharded)) is None:
            raise ValueError(
                f"{key!r} of {sharded.name} holds another rank's pieces. Move sharded state "
                "between ranks with torch.distributed.checkpoint's save and load."
            )
        return shard
    if not isinstance(value, torch.Tensor) or value.shape != sharded.param.shape or not value.dim():
        return copy.deepcopy(value)
    if sharded.is_split or value.layout != torch.strided:
        return sharded.mine_of(value.detach()).clone()
    return sharded.new_whole(value.dtype, value.device).copy_(value.detach())


def initialize_state(shards: Shards) -> None:
    """Give a new optimizer a state to be loaded into, by a step that changes no parameter."""
    params = [sharded for sharded in shards.params if sharded.param.requires_grad]
    gradients = {p.own: p.own.grad for p in shards.params if p.own is not None}
    rates = [(group, group["lr"]) for group in shards.outer.optim.param_groups if "lr" in group]
    try:
        for sharded in shards.params:
            if sharded.own is not None:
                is_trained = sharded.param.requires_grad
                sharded.own.grad = torch.zeros_like(sharded.own) if is_trained else None
        for group, rate in rates:
            group["lr"] = rate * 0
        shards.outer.optim.step()
    finally:
        for own, gradient in gradients.items():
            own.grad = gradient
        for group, rate in rates:
            group["lr"] = rate
    shards.mirror_state(params)
