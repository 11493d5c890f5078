"""The sharded optimizer that users see."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from instep import _C
from instep._comm import groups
from instep._compat.checkpoint_caller import checkpoint_caller
from instep._logger import Logger
from instep._sharded import loading, optimizer_traits, saving, update
from instep._sharded.coordinator import Coordinator, OSSJoinHook
from instep._sharded.protocol import CHECKPOINT_ADVICE
from instep._sharded.sharded_grad import ShardedGrad
from instep._sharded.shards import Shards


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
        optim: optimizer_traits.Factory = torch.optim.SGD,
        group: dist.ProcessGroup | None = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **defaults: Any,
    ) -> None:
        log = Logger()
        self.group = groups.resolve(group, log)
        self.rank, self.world_size = self.group.rank(), self.group.size()
        self._shards = Shards(self, optim, self.group, bool(broadcast_fp16), log)
        self._coordinator = Coordinator(self._shards, self.group)
        Joinable.__init__(self)
        torch.optim.Optimizer.__init__(self, params, defaults)

        optimizer_traits.check_arguments(optim, self.param_groups, defaults)
        inner = optim(self._shards.add(self.param_groups), **defaults)
        optimizer_traits.check_shardable(inner)
        if self.world_size > 1:
            optimizer_traits.check_independent(optim, self.param_groups, defaults)
        self.optim = inner
        self.defaults = inner.defaults
        self._shards.adopt_settings()
        self._coordinator.register(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add it on every rank. The parameters already there keep their owners."""
        super().add_param_group(param_group)
        if "optim" in vars(self):
            try:
                (inner,) = self._shards.add(self.param_groups[-1:])
            except _C.Error:
                self.param_groups.pop()
                raise
            self.optim.add_param_group(inner)
            self._shards.adopt_settings()
            self._coordinator.consolidated = None

    def refresh_trainable(self) -> None:
        """Never needed: every call notices parameters that were frozen, thawed, cast or moved."""
        self._coordinator.refresh()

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
        self._coordinator.call(
            "step", own=(bool(found_inf), update.hyperparameters(self._shards)), **kwargs
        )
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
        params = self._coordinator.params()
        chosen = set(params if filter_params_fn is None else filter_params_fn(params))
        gradients = {i: p.grad for i, p in enumerate(params) if p in chosen and p.grad is not None}
        with torch.no_grad():
            if any(isinstance(gradient, ShardedGrad) for gradient in gradients.values()):
                norm = self._coordinator.call("clip_grad_norm", list(gradients), order)
            else:
                norm = float(update.norm_of(list(gradients.values()), order) or 0)
        if not (factor := limit / (norm + 1e-6)) >= 1:
            self._scale_gradients(factor)
        is_double = any(gradient.dtype == torch.float64 for gradient in gradients.values())
        dtype = torch.float64 if is_double else torch.float32
        return torch.tensor(norm, dtype=dtype, device=params[0].device if params else None)

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        for sharded in self._shards.params:
            gradient = sharded.param.grad
            if isinstance(gradient, ShardedGrad):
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
        self._coordinator.consolidated = None
        state = self._coordinator.call("consolidate_state_dict", recipient_rank)
        self._coordinator.consolidated = recipient_rank, state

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
        consolidated = self._coordinator.consolidated
        if caller := checkpoint_caller():
            if caller == "load" and not self.state:
                loading.initialize_state(self._shards)
            state = self._coordinator.call("distributed_checkpoint")
        elif consolidated is None or (all_ranks and consolidated[0] != -1):
            try:
                state = self._coordinator.call("state_dict")
            except _C.DesyncError as error:
                if CHECKPOINT_ADVICE not in str(error):
                    error.args = (f"{error}\n{CHECKPOINT_ADVICE}",)
                raise
        elif (state := consolidated[1]) is None:
            raise _C.Error(
                f"the optimizer's state was consolidated on rank {consolidated[0]}, so rank "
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
        loading.load(self._shards, saved)
        self._coordinator.consolidated = None
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> NoReturn:
        raise _C.Error("an OSS holds only one rank's state. Save or copy its state_dict() instead.")

    # Ranks that have joined.

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return OSSJoinHook(self._coordinator)

    @property
    def join_device(self) -> torch.device:
        hint = self._shards.params[0].param.device if self._shards.params else None
        return groups.device_for_messages(self.group, hint)

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.group


def coordinator_of(optimizer: OSS) -> Coordinator:
    return optimizer._coordinator
