"""The reducer, and the Python features that act around its calls and steps."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from instep import _C
from instep._comm.bootstrap import Bootstrap
from instep._compat import engine
from instep._compat.dynamo import not_compiled
from instep._ddp.buffers import BufferHook, BufferSync
from instep._ddp.comm_hooks import Hook, check_hook, name_of
from instep._ddp.in_backward import InBackwardOptimizers
from instep._ddp.interfaces import GradientSharder, Wrapper
from instep._ddp.join_notifier import JoinNotifier
from instep._ddp.python_reducer import PythonReducer
from instep._ddp.reduction import Reduction
from instep._ddp.tracker import ModuleTracker, Named
from instep._logger import Logger, handle_of, raise_logged


class Supervisor(Protocol):
    """What runs the training loop around a wrapper."""

    def before_step(self, adapter: ReducerAdapter) -> None: ...
    def after_step(self, adapter: ReducerAdapter) -> None: ...


class ReducerAdapter:
    """Everything about a wrapper that is not copied or pickled with it.

    It refers to the wrapper weakly, so that dropping the wrapper tells the other ranks at once.
    """

    def __init__(self, ddp: Wrapper, group: dist.ProcessGroup | None, log: Logger) -> None:
        self.log = log
        self.reducer: _C.Reducer = _C.Reducer(ddp.gradient_as_bucket_view, self, handle_of(log))
        self.options = _C.ReducerOptions()
        self.options.has_lazy_buckets = ddp.lazy_bucket_allocation
        self.tracker = ModuleTracker(
            self.reducer, ddp.parameters_to_ignore, ddp._delay_all_reduce_params
        )
        self.reduction = Reduction(ddp, self.reducer, self.options, log)
        self.buffers = BufferSync(self.reducer, self.tracker)
        self.notifier: JoinNotifier | None = None
        self.sharder: GradientSharder | None = None
        self.traced: PythonReducer | None = None
        self.on_inputs: Callable[[object], None] | None = None  # of calls that record gradients
        self.has_trained: bool = False
        self.has_users_weight = False  # for the coming step, if there are step callbacks
        self.last_call_synced: bool | None = None  # None before the first
        self.has_unsynced_call = False  # as the last was, until a supervisor clears this
        # While set, the supervisor weights the gradient and shares the buffers.
        self.is_in_micro_batch = False
        self.micro_batch_weight: float | None = None
        self.supervisor: Supervisor | None = None
        self._on_averaged: Callable[[], None] | None = None
        self._ddp = weakref.ref(ddp)
        self._optimizers = InBackwardOptimizers()
        self._may_replicas_differ = False
        # What `before_call` leaves for `after_call`, by thread.
        self._started: dict[int, tuple[int, int]] = {}
        self.set_group(group)

    def set_group(self, group: dist.ProcessGroup | None) -> None:
        """Give the reducer a new communicator, which connects when it is first needed."""
        has_accelerator = self.wrapper().device_type != "cpu"
        self.bootstrap = Bootstrap(group, self.log, _C.Holder.WRAPPER, has_accelerator)
        self.reducer.set_communicator(self.bootstrap.new_communicator())
        self.notifier, self.has_users_weight = None, False
        self.options.is_strict = self.bootstrap.settings.is_strict and not self._may_replicas_differ
        self.reduction.apply(self.wrapper())
        if self.sharder is not None and group is not None:
            self.sharder = self.sharder.on_group(group)

    def _want_step_callbacks(self) -> None:
        self.options.has_step_callbacks = True
        self.reducer.set_options(self.options)

    def wrapper(self) -> Wrapper:
        ddp = self._ddp()
        assert ddp is not None, "the wrapper owns this object"
        return ddp

    def wrapped_params(self) -> Named:
        """Nothing for a wrapper with no other ranks, or one that has yet to look for its group."""
        ddp, group = self._ddp(), self.bootstrap.group or dist.group.WORLD
        if ddp is None or group is None or group.size() == 1:
            return []
        return self.tracker.wrapped(ddp.module)

    @property
    def keeps_replicas_equal(self) -> bool:
        """Whether a job whose averaged parameters came apart would be stopped."""
        return self.options.is_strict and self.options.checks_drift

    def let_replicas_differ(self) -> None:
        """The script has asked for that, as local SGD does. It holds on any later group too."""
        self._may_replicas_differ, self.options.is_strict = True, False
        self.reducer.set_options(self.options)

    # What the wrapper calls.

    def update(self, ddp: Wrapper) -> None:
        shares_buffers = ddp.forward_sync_buffers and self.buffers.hook is None
        changed = self.tracker.update(ddp._modules["module"], shares_buffers)
        if changed or not self.has_trained or self.tracker.is_unsettled or self.sharder:
            self._follow_change(changed)

    def _follow_change(self, changed: bool) -> None:
        has_optimizers = (changed or not self.has_trained) and self._optimizers.take_over(
            self.tracker.params
        )
        if has_optimizers or self.tracker.is_unsettled:
            self._want_step_callbacks()
        if self.sharder is not None:
            self.sharder.update(self.reducer, self.tracker, changed)

    def share_state(
        self, ddp: Wrapper, is_candidate: bool, buffers: bool, is_first: bool = False
    ) -> int:
        self.tracker.update(ddp.module, buffers)
        self.tracker.resend()
        return self.reducer.share_state(is_candidate, is_first)

    def leave_to_compiler(self, ddp: Wrapper) -> None:
        self.update(ddp)
        self.traced = PythonReducer(ddp, self.tracker.params)
        self.tracker.release()

    @not_compiled
    def before_call(self, ddp: Wrapper, is_forward: bool, inputs: object) -> None:
        if self.traced is not None:
            return
        notifier = self.notifier if is_forward and ddp._join_config.enable else None
        records = torch.is_grad_enabled()
        if (
            not ((records and is_forward) or self.is_in_micro_batch)
            and ddp.require_forward_param_sync
        ):
            self.buffers.take_pending(ddp, is_forward)
        if not records:
            if notifier is not None and notifier.announces_evaluation:
                notifier.before_forward(ddp, steps=False, buffers=False)
            return
        self.update(ddp)
        self.has_trained = True
        if self.on_inputs is not None:
            self.on_inputs(inputs)
        syncs = ddp.require_backward_grad_sync
        self._started[threading.get_ident()] = self.reducer.begin_call(syncs and is_forward)
        if is_forward and (self.tracker.buffers or notifier) and not self._is_recomputing():
            is_due = ddp.require_forward_param_sync or self.buffers.has_evaluated
            is_due &= not self.is_in_micro_batch
            shares_buffers = bool(is_due and ddp.forward_sync_buffers and self.tracker.buffers)
            if notifier is not None:
                notifier.before_forward(ddp, syncs, shares_buffers)
            if shares_buffers:
                self.buffers.before_forward(ddp)

    @not_compiled
    def after_call(self, ddp: Wrapper, is_forward: bool, output: object) -> None:
        if self.traced is not None or not torch.is_grad_enabled():
            return
        syncs = ddp.require_backward_grad_sync  # Lightning changes it during forward
        started = self._started.pop(threading.get_ident(), None) or self.reducer.begin_call(False)
        self.reducer.end_call(started, output, syncs, is_forward)
        self.last_call_synced, self.has_unsynced_call = bool(syncs), not syncs
        if is_forward:
            ddp.__dict__["require_forward_param_sync"] = syncs
            self.buffers.has_evaluated = False
        if self.tracker.buffers:  # the forward may have replaced some
            self.tracker.update_buffers(ddp.module)
        if self.buffers.is_hook_due:
            self.buffers.after_forward()

    def _is_recomputing(self) -> bool:
        """A forward inside this wrapper's own step is a checkpoint running it again."""
        return torch._C._current_graph_task_id() != -1 and self.reducer.is_stepping()

    def skip_step(self, ddp: Wrapper) -> None:
        if self.is_in_micro_batch:  # the loop's end synchronises
            return
        self.update(ddp)
        self.before_step()
        # If this rank skipped the forward too, the others may have buffers to share first.
        while self.reducer.shadow(0.0, False)[0] != "step":
            pass
        ddp.require_forward_param_sync = True
        self.after_step()

    def set_weight(self, weight: float) -> None:
        if self.is_in_micro_batch:
            self.micro_batch_weight = weight
            return
        self.reducer.set_weight(weight)
        self.has_users_weight = True

    def set_supervisor(self, supervisor: Supervisor | None) -> None:
        if self.supervisor is None and not self.options.has_step_callbacks:
            self.has_users_weight = False  # nothing has reset it after earlier steps
        self.supervisor = supervisor
        self._want_step_callbacks()

    def set_on_averaged(self, callback: Callable[[], None] | None) -> None:
        """It is called at the end of each backward that has averaged."""
        self._on_averaged = callback
        self.set_supervisor(self.supervisor)

    def set_comm_hook(self, state: object, hook: Hook) -> None:
        check_hook(hook, self.log)
        self.reduction.claim_hook(name_of(hook))
        if self.traced is None:
            self.reduction.set_hook(self.wrapper(), state, hook)
        else:
            self.traced.comm_hook = state, hook

    def set_manual_finalization(self, required: bool) -> None:
        if required and self.traced is not None:
            message = 'manual finalization cannot be used with optimize_ddp="python_reducer".'
            raise_logged(self.log, _C.Error(message))
        if self.reducer.is_stepping():
            message = (
                "require_manual_backward_finalization can be set only before a forward, or after "
                "finalize_backward()."
            )
            raise_logged(self.log, _C.Error(message))
        self.options.finalizes_manually = required
        self.reducer.set_options(self.options)

    def retire_replaced_params(self) -> None:
        """After each step, also on a rank that only follows."""
        if self.tracker.is_unsettled:
            self._follow_change(self.tracker.retire())

    def set_buffer_hook(self, hook: BufferHook) -> None:
        self.buffers.hook = hook
        self._want_step_callbacks()

    def start_announcing(self) -> JoinNotifier:
        if self.notifier is None:
            self.notifier = JoinNotifier(self.reducer)
            self._want_step_callbacks()
        return self.notifier

    def stats(self) -> dict[str, Any]:
        stats = self.reducer.stats()
        stats["no_overlap_reason"] = stats["no_overlap_reason"] or None
        return {"transport": self.bootstrap.transport, **stats}

    # What the reducer calls.

    def on_accelerator(self) -> None:
        engine.watch_backward_calls()

    def is_syncing(self) -> bool:
        return bool(self.wrapper().require_backward_grad_sync)

    def before_step(self) -> None:
        ddp = self._ddp()
        if ddp is not None and self.tracker.is_unsettled:
            self.update(ddp)
            self.tracker.confirm(self.log)
        if ddp is not None and self.notifier is not None and ddp._join_config.enable:
            self.notifier.before_step(ddp, self.sharder)
        if self.supervisor is not None:
            self.supervisor.before_step(self)

    def after_step(self) -> None:
        self.has_users_weight = False
        if self.supervisor is not None:
            self.supervisor.after_step(self)
        if self._on_averaged is not None:
            self._on_averaged()
        self.buffers.wait()
        self._optimizers.step()
        self.retire_replaced_params()
