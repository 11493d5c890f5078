"""Tells the reducer how to reduce a bucket: through which hook, in which dtype, at which size."""

from __future__ import annotations

import torch

from instep import _C
from instep._ddp import comm_hooks
from instep._ddp.arguments import CPU_LIMITS, DEFAULT_LIMITS
from instep._ddp.comm_hooks import Hook, HookRunner
from instep._ddp.interfaces import Wrapper
from instep._logger import Logger, raise_logged


class Reduction:
    """What the user has asked for, which outlasts a change of the group."""

    def __init__(
        self, ddp: Wrapper, reducer: _C.Reducer, options: _C.ReducerOptions, log: Logger
    ) -> None:
        self.hook_name: str | None = None
        self._reducer = reducer
        self._options = options
        self._log = log
        self._wire_dtype = ddp.mixed_precision.reduce_dtype if ddp.mixed_precision else None
        self._hook: tuple[object, Hook] | None = None
        self._runner: HookRunner | None = None  # which the reducer holds weakly

    def apply(self, ddp: Wrapper) -> None:
        options, runner = self._options, None
        options.wire_dtype, options.checks_drift = self._wire_dtype, True
        if self._hook is not None:
            state, hook = self._hook
            if dtype := comm_hooks.compression_of(hook, state, ddp.process_group):
                options.wire_dtype = dtype
            else:
                options.checks_drift = comm_hooks.keeps_replicas_equal(hook)
                runner = HookRunner(state, hook)
        # Hooks, whose results may depend on the buckets, get the ones that torch would give them.
        is_plain_cpu = not runner and ddp.device_type == "cpu" and not ddp.is_multi_device_module
        default = CPU_LIMITS if is_plain_cpu else DEFAULT_LIMITS
        options.bucket_limits = ddp._bucket_limits or default
        options.rebuilds_once = runner is not None
        self._reducer.use_all_reduce(ddp.gradient_as_bucket_view, runner)
        self._runner = runner
        self._reducer.set_setting("communication hook", "registered" if runner else "")
        self._reducer.set_options(options)

    def claim_hook(self, name: str) -> None:
        if (known := self.hook_name) is not None:
            message = (
                f"register_comm_hook can only be called once, and {known} is already registered."
            )
            raise_logged(self._log, _C.Error(message))
        if self._reducer.is_stepping():
            message = "a communication hook cannot be registered during backward."
            raise_logged(self._log, _C.Error(message))
        self.hook_name = name

    def set_hook(self, ddp: Wrapper, state: object, hook: Hook) -> None:
        self._hook = state, hook
        self.apply(ddp)

    def set_wire_dtype(self, dtype: torch.dtype) -> None:
        self._options.wire_dtype = self._wire_dtype = dtype
        self._reducer.set_options(self._options)
