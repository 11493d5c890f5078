"""torch's ``Join`` protocol, on a rank that has run out of data and shadows the others."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from instep._comm import groups
from instep._ddp import registry
from instep._ddp.adapter import ReducerAdapter
from instep._ddp.interfaces import Wrapper
from instep._ddp.join_notifier import BUFFERS, OPTIMIZER, STEP, JoinNotifier


class DDPJoinHook(JoinHook):
    def __init__(
        self, ddp: Wrapper, adapter: ReducerAdapter, divide_by_initial_world_size: bool
    ) -> None:
        self._ddp = ddp
        self._adapter = adapter
        self._weight = float(divide_by_initial_world_size)
        self._own_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] | None = None
        params = set(ddp.parameters())
        # The user's objects are the keys, and so are kept alive.
        self._by_object = {
            key: optimizer
            for key, optimizer in list(registry.optimizers.items())
            if groups.are_alike(optimizer.group, ddp.process_group)
            and not params.isdisjoint(optimizer.params())
        }
        self._optimizers = {optimizer.serial: optimizer for optimizer in self._by_object.values()}
        announce = adapter.start_announcing().before_optimizer
        for serial, optimizer in self._optimizers.items():
            optimizer.notify_joined = functools.partial(announce, weakref.ref(ddp), serial)

    def main_hook(self) -> None:
        self.follow(self.await_announcement() or 0)

    def await_announcement(self) -> int | None:
        """None if all ranks have joined."""
        self._adapter.update(self._ddp)
        kind, code = self._adapter.reducer.shadow(self._weight, True)
        return None if kind == "all_joined" else code

    def follow(self, code: int) -> None:
        adapter = self._adapter
        if self._own_gradients is None:
            sharded = adapter.sharder.params if adapter.sharder else set()
            # Copies, since bucket views are about to be overwritten.
            self._own_gradients = [
                (p, None if p.grad is None else p.grad.detach().clone())
                for p in adapter.tracker.params
                if p not in sharded
            ]
        if code >= OPTIMIZER:
            return self._optimizers[code // OPTIMIZER].shadow()
        if code & BUFFERS and adapter.buffers.hook is not None:
            adapter.buffers.share()
        elif code & BUFFERS:
            adapter.reducer.shadow(self._weight, True)
        if code & STEP:
            self._shadow_step()
        adapter.buffers.wait()

    def _shadow_step(self) -> None:
        adapter = self._adapter
        while True:
            # It receives the mean, so that ZeroRedundancyOptimizer's hook can step with it.
            for param in adapter.tracker.params:
                if (shard := getattr(param.grad, "shard", None)) is None:
                    param.grad = None
                else:
                    shard.unreduced = None
            kind, code = adapter.reducer.shadow(self._weight, True)
            if kind == "step":
                adapter.retire_replaced_params()
            if kind != "announcement":
                return
            self._optimizers[code // OPTIMIZER].shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        ddp, adapter = self._ddp, self._adapter
        for _, optimizer in sorted(self._optimizers.items()):
            optimizer.catch_up(is_last_joiner)
            optimizer.notify_joined = None
        for param, gradient in self._own_gradients or ():
            param.grad = gradient
        self._own_gradients = None
        if adapter.notifier is not None:
            adapter.notifier.announces_evaluation = False
        ddp.require_forward_param_sync = True
        ddp._authoritative_rank = adapter.share_state(ddp, is_last_joiner, ddp.forward_sync_buffers)


class DDPJoin(Join):
    """The context that ``ddp.join()`` returns.

    torch's counts the active ranks with an all-reduce on the user's group, where a death or a wait
    would go unexplained. With one joinable, the announcements say as much.
    """

    def __init__(
        self, ddp: Wrapper, notifier: JoinNotifier, enable: bool, throw: bool, **kwargs: Any
    ):
        super().__init__([ddp], enable, throw, **kwargs)
        self._notifier = notifier
        notifier.announces_evaluation, notifier.is_only_joinable = throw, True

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        if type is not None:
            return
        self._notifier.settle()
        if not self._enable:
            return
        (hook,) = self._join_hooks
        assert isinstance(hook, DDPJoinHook)
        is_last_joiner = True
        while (code := hook.await_announcement()) is not None:
            if self._throw_on_early_termination:
                raise RuntimeError(f"Rank {self._rank} exhausted all inputs.")
            hook.follow(code)
            is_last_joiner = False
        hook.post_hook(is_last_joiner)
