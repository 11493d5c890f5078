"""The sharded optimizer that users see."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from instep import _C
from instep._comm import groups
from instep._compat.checkpoint_caller import checkpoint_caller
from instep._ddp import registry
from instep._logger import Logger
from instep._sharded import kinds, loading, saving, update
from instep._sharded.communicator import CHECKPOINT_ADVICE, Call, Line
from instep._sharded.join import Briefer, Follower
from instep._sharded.partition import Ledger, Piece, Size
from instep._sharded.sharded_grad import StandIn
from instep._sharded.sharded_param import Member, memory_order

# What each collective call runs, on every rank: f(oss, the active ranks' own values, *terms).
_BODIES: dict[str, Callable[..., Any]] = {
    "step": update.step,
    "unscale": update.unscale,
    "clip_grad_norm": update.clip_grad_norm,
    "consolidate_state_dict": saving.gather,
    "state_dict": saving.gather,
    "distributed_checkpoint": saving.scatter,
    "catch_up": lambda *_: None,
}
_READING_GRADIENTS = ("step", "unscale", "clip_grad_norm")


class OSS(torch.optim.Optimizer, Joinable):
    """Keeps 1/N of an optimizer's state on each rank, and gives the results of the plain one.

    ``optim`` is the optimizer's class, and ``defaults`` its arguments. Each rank updates its own
    part of the parameters with an instance, kept in ``.optim``, and receives the other parts.
    ``broadcast_fp16`` sends float32 parameters as float16. ``broadcast_buffer_size`` and
    ``force_broadcast_object`` are accepted and never needed.
    """

    __module__ = "instep"
    # GradScaler then calls step() even to skip it, so that the ranks can agree.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        optim: kinds.Factory = torch.optim.SGD,
        group: dist.ProcessGroup | None = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **defaults: Any,
    ) -> None:
        self._log = Logger()
        self.group = groups.resolve(group, self._log)
        self.rank, self.world_size = self.group.rank(), self.group.size()
        self._factory = optim
        self._is_halved = bool(broadcast_fp16)
        self._members: list[Member] = []
        # Frozen parameters have no state, so they are balanced apart, for the day they thaw.
        self._ledgers = {True: Ledger(self.world_size), False: Ledger(self.world_size)}
        self._line = Line(self.group, self._log)
        self._briefer = Briefer()
        self._consolidated: tuple[int, saving.State | None] | None = None
        self._has_warned = False
        Joinable.__init__(self)
        torch.optim.Optimizer.__init__(self, params, defaults)

        kinds.check_arguments(optim, self.param_groups, defaults)
        inner = optim(self._share_out(self.param_groups), **defaults)
        kinds.check_shardable(inner)
        self.optim = inner
        self.defaults = inner.defaults
        self._adopt_settings()
        self._serial = registry.count_optimizer(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add it on every rank. The parameters already there keep their owners."""
        super().add_param_group(param_group)
        if "optim" in vars(self):
            self.optim.add_param_group(*self._share_out(self.param_groups[-1:]))
            self._adopt_settings()

    def refresh_trainable(self) -> None:
        """Never needed: every call notices parameters that were frozen, thawed, cast or moved."""
        for number, member in enumerate(self._members):
            if member.has_moved():
                gradient = member.param.grad
                member.follow(member.param in self.state or isinstance(gradient, StandIn))
                self._line.use_device(member.param.device)
                if isinstance(gradient, StandIn) and member.stand_in is None:
                    member.param.grad = member.stand_in = StandIn.of(member, number, self)
                    member.stand_in.take_over(gradient)

    def _share_out(self, added: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Find owners for the groups' parameters, and return the inner optimizer's groups."""
        params = [param for group in added for param in group["params"]]
        may_split = kinds.is_elementwise(self._factory)
        pieces: dict[torch.Tensor, tuple[Piece, ...]] = {}
        for is_trainable, ledger in self._ledgers.items():
            alike = [p for p in params if p.requires_grad == is_trainable]
            sizes = [
                Size(p.numel(), p.element_size(), may_split and memory_order(p) is not None)
                for p in alike
            ]
            pieces.update(zip(alike, ledger.deal(sizes), strict=True))
        inner = []
        for group in added:
            first = len(self._members)
            for place, param in enumerate(group["params"]):
                name = group["param_names"][place] if "param_names" in group else None
                name = name or f"parameter {len(self._members)}"
                self._members.append(Member(param, name, pieces[param], self.rank))
            own = [member.own for member in self._members[first:] if member.own is not None]
            inner.append({**kinds.settings_of(group), "params": own})
        return inner

    def _adopt_settings(self) -> None:
        for group, inner in zip(self.param_groups, self.optim.param_groups, strict=True):
            for key, value in kinds.settings_of(inner).items():
                group.setdefault(key, value)
        self._line.describe(self._members, type(self.optim).__name__, self._is_halved)
        self._consolidated = None

    def _mirror_state(self, members: Iterable[Member]) -> None:
        """``.state`` has the same keys on every rank, and this rank's pieces as values."""
        for member in members:
            own = None if member.own is None else self.optim.state.get(member.own)
            self.state[member.param] = own or {}

    # Training.

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the parameters. Every rank must call it. ``kwargs`` go to ``optim.step``."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if scale is not None:
            self._scale_gradients(scale.double().reciprocal().item())
        Join.notify_join_context(self)
        self._perform("step", own=(bool(found_inf), update.hyperparameters(self)), **kwargs)
        return loss

    def clip_grad_norm(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        filter_params_fn: Callable[[Any], Iterable[torch.Tensor]] | None = None,
    ) -> torch.Tensor:
        """As ``clip_grad_norm_``, over this optimizer's parameters. Every rank must call it.

        ``filter_params_fn`` takes the list of parameters, and returns those that count towards the
        norm. All are scaled.
        """
        limit, order = float(max_norm), float(norm_type)
        if order == 0 or math.isnan(order):
            raise ValueError(f"norm_type cannot be {norm_type}.")
        params = [member.param for member in self._members]
        chosen = set(params if filter_params_fn is None else filter_params_fn(params))
        gradients = {i: p.grad for i, p in enumerate(params) if p in chosen and p.grad is not None}
        with torch.no_grad():
            if any(isinstance(gradient, StandIn) for gradient in gradients.values()):
                norm = self._perform("clip_grad_norm", list(gradients), order)
            else:
                norm = float(update.norm_of(list(gradients.values()), order) or 0)
        if not (factor := limit / (norm + 1e-6)) >= 1:
            self._scale_gradients(factor)
        is_double = any(gradient.dtype == torch.float64 for gradient in gradients.values())
        dtype = torch.float64 if is_double else torch.float32
        return torch.tensor(norm, dtype=dtype, device=params[0].device if params else None)

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        for member in self._members:
            gradient = member.param.grad
            if isinstance(gradient, StandIn):
                gradient.edit("mul_", factor)
            elif gradient is not None:
                gradient.mul_(factor)

    # Checkpoints.

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Gather the state on one rank of the group, or with -1 on all. Every rank must call it."""
        if not (isinstance(recipient_rank, int) and -1 <= recipient_rank < self.world_size):
            raise ValueError(
                f"recipient_rank must be -1 or a rank from 0 to {self.world_size - 1} of the "
                f"optimizer's group, not {recipient_rank!r}."
            )
        self._consolidated = None
        state = self._perform("consolidate_state_dict", recipient_rank)
        self._consolidated = recipient_rank, state

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """The whole state, in the plain optimizer's format and on the CPU.

        After ``consolidate_state_dict``, and until the state changes, this communicates nothing and
        only the recipient may call it. Otherwise, or with ``all_ranks``, every rank must call it.
        """
        own, state = self.state, self._whole_state(all_ranks)
        self.state = collections.defaultdict(dict, {k: dict(v) for k, v in state.items()})
        try:
            return super().state_dict()
        finally:
            self.state = own

    def _whole_state(self, all_ranks: bool) -> saving.State:
        state: saving.State | None
        if caller := checkpoint_caller():
            if caller == "load" and not self.state:
                loading.make_room(self)
            state = self._perform("distributed_checkpoint")
        elif self._consolidated is None or (all_ranks and self._consolidated[0] != -1):
            try:
                state = self._perform("state_dict")
            except _C.DesyncError as error:
                if CHECKPOINT_ADVICE not in str(error):
                    error.args = (f"{error}\n{CHECKPOINT_ADVICE}",)
                raise
        elif (state := self._consolidated[1]) is None:
            raise _C.Error(
                f"the optimizer's state was consolidated on rank {self._consolidated[0]}, so rank "
                f"{self.rank} does not have it. Call state_dict() there, or consolidate with "
                "recipient_rank=-1."
            )
        assert state is not None
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a whole state, from any number of ranks or none. It communicates nothing."""
        saved = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        self.refresh_trainable()
        loading.load(self, saved)
        self._consolidated = None
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> NoReturn:
        raise _C.Error("an OSS holds only one rank's state. Save or copy its state_dict() instead.")

    # Collective calls, and ranks that have joined.

    def _perform(self, name: str, *terms: Any, own: Any = None, **options: Any) -> Any:
        if self._briefer.herald is not None:
            self._briefer.herald()
        return self._take_part(Call(name, terms, own), options)

    def _follow(self) -> None:
        self._take_part(None, {})

    def _catch_up(self, is_active: bool) -> None:
        self._take_part(Call("catch_up", ()) if is_active else None, {})

    def _take_part(self, mine: Call | None, options: dict[str, Any]) -> Any:
        self.refresh_trainable()
        calls = {r: c for r, c in enumerate(self._line.begin(mine)) if c}
        name, terms, _ = next(iter(calls.values()))
        if name == "step":
            self._consolidated = None
        try:
            with self._briefer.briefed(self, list(calls), name in _READING_GRADIENTS):
                return _BODIES[name](self, [c.own for c in calls.values()], *terms, **options)
        finally:
            self._line.end()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return Follower(self)

    @property
    def join_device(self) -> torch.device:
        hint = self._members[0].param.device if self._members else None
        return groups.device_for_messages(self.group, hint)

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.group
