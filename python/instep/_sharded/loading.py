"""Takes this rank's pieces out of an ordinary state dict. Every rank checks all of it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from instep._sharded import kinds
from instep._sharded.scattered import Scattered
from instep._sharded.sharded_param import Member

if TYPE_CHECKING:
    from instep._sharded.optimizer import OSS


def load(oss: OSS, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError('an optimizer\'s state dict has the keys "state" and "param_groups".')
    if (theirs := len(saved["param_groups"])) != len(oss.param_groups):
        raise ValueError(
            f"the state dict has {theirs} parameter groups, and this optimizer has "
            f"{len(oss.param_groups)}."
        )
    members = iter(oss._members)
    inner: dict[str, Any] = {"state": {}, "param_groups": []}
    having_state = []
    for number, group in enumerate(oss.param_groups):
        stored = saved["param_groups"][number]
        if len(stored["params"]) != len(group["params"]):
            raise ValueError(
                f"parameter group {number} has {len(stored['params'])} parameters in the state "
                f"dict, and {len(group['params'])} in this optimizer."
            )
        settings = kinds.settings_of(group) | copy.deepcopy(kinds.settings_of(stored))
        inner["param_groups"].append({**settings, "params": []})
        shapes: dict[int, Any] = {}
        for key in stored["params"]:
            member = next(members)
            # torch.distributed.checkpoint puts what is not a tensor under the key as text.
            state = {**saved["state"].get(key, {}), **saved["state"].get(str(key), {})}
            if state:
                if (dims := member.param.dim()) not in shapes:
                    shapes[dims] = kinds.state_shapes(oss._factory, settings, dims)
                _check(member, state, shapes[dims])
                having_state.append(member)
            if member.own is not None:
                inner["param_groups"][-1]["params"].append(id(member))
                if state:
                    inner["state"][id(member)] = {k: _own(member, k, v) for k, v in state.items()}

    oss.optim.load_state_dict(inner)
    for group, loaded in zip(oss.param_groups, oss.optim.param_groups, strict=True):
        group.update(kinds.settings_of(loaded))
    oss.state.clear()
    oss._mirror_state(having_state)
    for member in oss._members:
        member.remainder = None


def _check(member: Member, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
    for key, dims in shapes.items():
        if key not in state:
            raise ValueError(
                f"the state of {member.name} has no {key!r}, only {', '.join(map(repr, state))}. "
                "Was it saved by another kind of optimizer?"
            )
        if not dims or state[key] is None:
            continue
        wanted = [size if own else 1 for size, own in zip(member.param.shape, dims, strict=True)]
        if (found := list(getattr(state[key], "shape", ()))) != wanted:
            raise ValueError(
                f"{key!r} of {member.name} has shape {found} in the state dict, and must have "
                f"{wanted}. Was it saved from another model, or with parameters in another order?"
            )


def _own(member: Member, key: str, value: Any) -> Any:
    if isinstance(value, Scattered):
        if (piece := value.piece_for(member)) is None:
            raise ValueError(
                f"{key!r} of {member.name} holds another rank's pieces. Move sharded state between "
                "ranks with torch.distributed.checkpoint's save and load."
            )
        return piece
    if not isinstance(value, torch.Tensor) or value.shape != member.param.shape or not value.dim():
        return copy.deepcopy(value)
    if member.is_split or value.layout != torch.strided:
        return member.mine_of(value.detach()).clone()
    return member.new_whole(value.dtype, value.device).copy_(value.detach())


def make_room(oss: OSS) -> None:
    """Give a new optimizer a state to be loaded into, by a step that changes no parameter."""
    members = [member for member in oss._members if member.param.requires_grad]
    gradients = {m.own: m.own.grad for m in oss._members if m.own is not None}
    rates = [(group, group["lr"]) for group in oss.optim.param_groups if "lr" in group]
    try:
        for member in oss._members:
            if member.own is not None:
                is_trained = member.param.requires_grad
                member.own.grad = torch.zeros_like(member.own) if is_trained else None
        for group, rate in rates:
            group["lr"] = rate * 0
        oss.optim.step()
    finally:
        for own, gradient in gradients.items():
            own.grad = gradient
        for group, rate in rates:
            group["lr"] = rate
    oss._mirror_state(members)
