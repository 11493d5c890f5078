"""Under ``join()``, a rank that is out of data still owns parameters, and must update them.

It runs none of the training loop, so one rank that does briefs it before each call: on the
hyperparameters, and on what has happened to the gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.algorithms.join import JoinHook
from torch.utils._pytree import tree_map_only

from instep._sharded.optimizer_traits import settings_of
from instep._sharded.sharded_grad import StandIn
from instep._sharded.sharded_param import Member

if TYPE_CHECKING:
    from instep._sharded.optimizer import OSS


def _as_numbers(values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.item() if t.numel() == 1 else t.cpu(), values)


def _whole_of(member: Member) -> torch.Tensor | None:
    gradient = member.param.grad
    return gradient.shard.rest if isinstance(gradient, StandIn) else gradient


class Briefer:
    def __init__(self) -> None:
        # Set while one of instep's wrappers is in join(). It tells joined ranks to follow.
        self.herald: Callable[[], None] | None = None
        self._edits: list[tuple[int, str, Any, Any]] = []

    def note_edit(self, index: int, name: str, args: Any, kwargs: Any) -> None:
        if self.herald is not None:
            self._edits.append((index, name, _as_numbers(args), _as_numbers(kwargs)))

    @contextlib.contextmanager
    def briefed(self, oss: OSS, active: list[int], with_wholes: bool) -> Iterator[None]:
        """Collective. Within it, joined ranks hold what the first active rank does."""
        borrowers = {} if len(active) == oss.world_size else self._brief(oss, active, with_wholes)
        try:
            yield
        finally:
            self._edits.clear()
            for member, own in borrowers.items():
                member.param.grad = own

    def _brief(self, oss: OSS, active: list[int], with_wholes: bool) -> dict[Member, Any]:
        leader = active[0]
        mine = self._briefing(oss, with_wholes) if oss.rank == leader else None
        settings, edits, are_parts, wholes = oss._line.gather(mine)[leader]
        has_joined = oss.rank not in active
        borrowers = {}
        if has_joined:
            for group, theirs in zip(oss.param_groups, settings, strict=True):
                group.update(theirs)
            # This rank made the first few itself, before it left the loop.
            for index, name, args, kwargs in edits[len(self._edits) :]:
                if (stand_in := oss._members[index].stand_in) is not None:
                    stand_in.edit(name, *args, **kwargs)
        for member, is_part, form in zip(oss._members, are_parts, wholes, strict=True):
            whole = self._pass_on(oss, leader, member, form)
            if has_joined and is_part and member.stand_in is not None:
                member.param.grad, member.stand_in.shard.rest = member.stand_in, whole
            elif has_joined:
                own = member.param.grad
                borrowers[member] = None if isinstance(own, StandIn) else own
                member.param.grad = whole
        return borrowers

    def _briefing(self, oss: OSS, with_wholes: bool) -> tuple[Any, ...]:
        def form_of(whole: torch.Tensor | None) -> Any:
            if whole is None or not with_wholes:
                return None
            return whole.dtype if whole.layout == torch.strided else whole.detach().cpu()

        return (
            _as_numbers([settings_of(group) for group in oss.param_groups]),
            self._edits,
            [isinstance(member.param.grad, StandIn) for member in oss._members],
            [form_of(_whole_of(member)) for member in oss._members],
        )

    @staticmethod
    def _pass_on(oss: OSS, leader: int, member: Member, form: Any) -> Any:
        """``form`` is a dense gradient's dtype, a sparse gradient itself, or None."""
        if not isinstance(form, torch.dtype):
            return None if form is None else form.to(member.param.device)
        whole = member.new_whole(form, member.param.device)
        if oss.rank == leader and (source := _whole_of(member)) is not None:
            whole.copy_(source.detach())
        oss._line.broadcast([[]] * leader + [[whole]])
        return whole


class Follower(JoinHook):
    """For ``Join([ddp, oss])``. Beside torch's wrapper it expects one step for each forward."""

    def __init__(self, oss: OSS) -> None:
        self._oss = oss

    def main_hook(self) -> None:
        if self._oss._briefer.herald is None:
            self._oss._follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._oss._catch_up(is_last_joiner)
