"""The reducer, and the pieces that act around its calls and steps."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from instep import _C, _engine, _trace
from instep._arguments import CPU_LIMITS, DEFAULT_LIMITS
from instep._buffer_hook import BufferHook
from instep._comm_hooks import (
    Hook,
    HookRunner,
    check_hook,
    compression_of,
    keeps_replicas_equal,
    name_of,
)
from instep._connect import Connector
from instep._dynamo import not_compiled
from instep._in_backward import InBackwardOptimizers
from instep._join import Announcer
from instep._logger import Logger
from instep._traced import TracedMeans
from instep._tracker import Tracker

if TYPE_CHECKING:
    from instep._ddp import DistributedDataParallel
    from instep._sharded.wrapper import Sharder


class Core:
    """Everything about a wrapper that is not copied or pickled with it.

    It refers to the wrapper weakly, so that dropping the wrapper tells the other ranks at once.
    """

    reducer: _C.Reducer
    has_trained: bool

    def __init__(self, ddp: DistributedDataParallel, log: Logger) -> None:
        self.log = log
        self.connector = Connector(log)
        # Hooks, whose results may depend on the buckets, get the ones that torch would give them.
        self._hook_limits = ddp._bucket_limits or DEFAULT_LIMITS
        is_on_cpu = ddp.device_type == "cpu" and not ddp.is_multi_device_module
        limits = ddp._bucket_limits or (CPU_LIMITS if is_on_cpu else DEFAULT_LIMITS)
        self.reducer = _C.Reducer(ddp.gradient_as_bucket_view, self, log._handle)
        self.reducer.set_bucket_limits(limits)
        self.tracker = Tracker(self.reducer, ddp.parameters_to_ignore, ddp._delay_all_reduce_params)
        self.comm_hook_name: str | None = None
        self.buffer_hook: BufferHook | None = None
        self.announcer: Announcer | None = None
        self.sharder: Sharder | None = None
        self.traced: TracedMeans | None = None
        self.has_trained = False
        self._ddp = weakref.ref(ddp)
        self._hook_runner: HookRunner | None = None
        self._optimizers = InBackwardOptimizers()
        self._has_due_buffer_hook = False
        if ddp.mixed_precision is not None:
            self.reducer.set_wire_dtype(ddp.mixed_precision.reduce_dtype)

    def wrapper(self) -> DistributedDataParallel:
        ddp = self._ddp()
        assert ddp is not None, "the wrapper owns this object"
        return ddp

    # What the wrapper calls.

    def update(self, ddp: DistributedDataParallel) -> None:
        shares_buffers = ddp.forward_sync_buffers and self.buffer_hook is None
        changed = self.tracker.update(ddp._modules["module"], shares_buffers)
        if (changed or not self.has_trained) and self._optimizers.take_over(self.tracker.params):
            self.reducer.set_step_callbacks(True)
        if self.sharder is not None:
            self.sharder.update(self, changed)

    def share_state(self, ddp: DistributedDataParallel, is_candidate: bool, buffers: bool) -> int:
        self.tracker.update(ddp.module, buffers)
        return self.reducer.share_state(is_candidate)

    def leave_to_compiler(self, ddp: DistributedDataParallel) -> None:
        self.update(ddp)
        self.traced = TracedMeans(ddp)
        self.tracker.release()

    @not_compiled
    def before_call(self, ddp: DistributedDataParallel, is_forward: bool) -> tuple[int, int] | None:
        """Returns what ``after_call`` needs, or None if the call records no gradients."""
        if self.traced is not None:
            return None
        announcer = self.announcer if is_forward and ddp._join_config.enable else None
        if not torch.is_grad_enabled():
            if announcer is not None and announcer.announces_evaluation:
                announcer.before_forward(ddp, steps=False, buffers=False)
            return None
        self.update(ddp)
        self.has_trained = True
        syncs = ddp.require_backward_grad_sync
        started = self.reducer.begin_call(syncs and is_forward)
        # A forward inside backward is a checkpoint running it again.
        if (
            is_forward
            and (self.tracker.buffers or announcer)
            and torch._C._current_graph_task_id() == -1
        ):
            shares_buffers = ddp.will_sync_module_buffers()
            if announcer is not None:
                announcer.before_forward(ddp, syncs, shares_buffers)
            if shares_buffers:
                self._share_buffers()
        return started

    @not_compiled
    def after_call(
        self,
        ddp: DistributedDataParallel,
        is_forward: bool,
        started: tuple[int, int],
        output: object,
    ) -> None:
        syncs = ddp.require_backward_grad_sync  # Lightning changes it during forward
        self.reducer.end_call(started, output, syncs)
        if is_forward:
            ddp.__dict__["require_forward_param_sync"] = syncs
        if self.tracker.buffers:  # the forward may have replaced some
            self.tracker.update_buffers(ddp.module)
        if self._has_due_buffer_hook and self.buffer_hook is not None:
            self._has_due_buffer_hook = False
            self.buffer_hook.run(self.tracker.buffers)

    def _share_buffers(self) -> None:
        if self.buffer_hook is None:
            self.reducer.share_buffers()
        elif self.buffer_hook.runs_before_forward:
            self.buffer_hook.run(self.tracker.buffers)
        else:
            self._has_due_buffer_hook = True

    def skip_step(self, ddp: DistributedDataParallel) -> None:
        self.update(ddp)
        self.before_step()
        # If this rank skipped the forward too, the others may have buffers to share first.
        while self.reducer.follow(0.0, False)[0] != "step":
            pass
        ddp.require_forward_param_sync = True
        self.after_step()

    def claim_comm_hook(self, name: str) -> None:
        if self.comm_hook_name is not None:
            self.log._raise(
                _C.Error(
                    "register_comm_hook can only be called once, and "
                    f"{self.comm_hook_name} is already registered."
                )
            )
        self.comm_hook_name = name

    def set_comm_hook(self, state: object, hook: Hook) -> None:
        check_hook(hook, self.log)
        self.claim_comm_hook(name_of(hook))
        if self.traced is not None:
            self.traced.comm_hook = state, hook
            return
        ddp = self._ddp()
        if ddp is not None and (dtype := compression_of(hook, state, ddp.process_group)):
            self.reducer.set_wire_dtype(dtype)
            return
        self._hook_runner = HookRunner(state, hook)
        self.reducer.set_comm_hook(self._hook_runner)
        self.reducer.set_bucket_limits(self._hook_limits)
        self.reducer.set_setting("communication hook", "registered")
        self.reducer.set_drift_check(keeps_replicas_equal(hook))

    def set_buffer_hook(self, hook: BufferHook) -> None:
        self.buffer_hook = hook
        self.reducer.set_step_callbacks(True)

    def start_announcing(self) -> Announcer:
        if self.announcer is None:
            self.announcer = Announcer(self)
            self.reducer.set_step_callbacks(True)
        return self.announcer

    def stats(self) -> dict[str, Any]:
        stats = self.reducer.stats()
        stats["no_overlap_reason"] = stats["no_overlap_reason"] or None
        return {"transport": self.connector.transport, **stats}

    # What the reducer calls.

    def connect(self) -> _C.Channel:
        ddp = self.wrapper()
        wiring, vigil = self.connector.connect(ddp.process_group)
        if folder := self.connector.settings.trace:
            _trace.follow(self.log, folder, ddp.process_group, self.connector.wrapper)
        return _C.Channel(wiring, vigil, ddp.process_group)

    def on_accelerator(self) -> None:
        _engine.watch_backward_calls()

    def before_step(self) -> None:
        ddp = self._ddp()
        if ddp is not None and self.announcer is not None and ddp._join_config.enable:
            self.announcer.before_step(ddp)

    def after_step(self) -> None:
        if self.buffer_hook is not None:
            self.buffer_hook.wait()
        self._optimizers.step()
