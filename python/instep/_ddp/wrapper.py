"""The wrapper that users see."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from instep import _C, _mixed_precision
from instep._comm import groups
from instep._comm.bootstrap import refuse_on_all_ranks
from instep._compat.dynamo import not_compiled, only_callees_compiled
from instep._ddp import arguments, attribute_search, python_reducer, registry, storage, unaveraged
from instep._ddp.adapter import ReducerAdapter
from instep._ddp.comm_hooks import Hook
from instep._ddp.interfaces import TorchDDP
from instep._ddp.join import DDPJoin, DDPJoinHook
from instep._ddp.torch_private import TorchPrivate
from instep._ddp.tracker import synced_params
from instep._logger import Logger, raise_logged


class _ActiveWrapper:
    """Stands for torch's ``_active_ddp_module``, which has torch.compile split graphs at buckets.

    Assigning to that in each forward would empty Python's caches for the class and its subclasses.
    """

    def __init__(self) -> None:
        self.running: list[Any] = [None]  # then the wrappers in their modules' calls, on any thread

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self.running[-1]


_active: Any = _ActiveWrapper()
_torch_attributes = vars(TorchDDP)


class DistributedDataParallel(TorchPrivate):
    """Keeps a module's replicas in step by averaging their gradients during backward.

    It takes the arguments of ``torch.nn.parallel.DistributedDataParallel`` and is an instance of
    it, but runs on instep's reducer. ``find_unused_parameters``, ``static_graph``,
    ``skip_all_reduce_unused_params`` and ``batched_grad_copy`` are accepted and never needed.
    The module's public attributes and methods can be used through the wrapper.
    """

    lazy_bucket_allocation = False  # for wrappers that were pickled without it
    _has_shared_state = True
    _is_replica = False  # zero_grad asks, and a failed look-up is slow

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: torch.Tensor | None = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        self.logger = log = Logger()
        self._group = arguments.process_group(process_group, device_mesh, module, log)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        if check_reduction:
            warnings.warn("check_reduction is deprecated, and does nothing.", FutureWarning, 2)
        shares_buffers_now, self.forward_sync_buffers = arguments.buffer_policy(
            broadcast_buffers, forward_sync_buffers
        )
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = bool(gradient_as_bucket_view)
        self.static_graph = static_graph
        self.mixed_precision = mixed_precision
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = bool(lazy_bucket_allocation)
        self._has_shared_state = bool(init_sync)
        self.require_backward_grad_sync = True
        self.require_forward_param_sync = True
        try:
            self._adopt(module, device_ids, output_device)
            self._bucket_limits = arguments.bucket_limits(bucket_cap_mb, bucket_cap_mb_list)
            self._delay_all_reduce_params = arguments.delayed_params(
                delay_all_reduce_named_params, param_to_hook_all_reduce
            )
        except (TypeError, ValueError, _C.Error) as error:
            refuse_on_all_ranks(error, self._group if init_sync else None, log)
        self.bucket_bytes_cap = max(self._bucket_limits or arguments.DEFAULT_LIMITS)
        self.bucket_bytes_cap_list = list(self._bucket_limits) if bucket_cap_mb_list else []
        if mixed_precision is not None:
            _mixed_precision.install(module, mixed_precision)

        self._start()
        if init_sync:
            is_root = self.process_group.rank() == 0
            self._adapter.share_state(self, is_root, shares_buffers_now, is_first=True)
        elif problem := self._adapter.bootstrap.settings.problem:
            raise_logged(log, _C.Error(problem))
        else:
            self._adapter.tracker.update(module, shares_buffers=False)
        # Only now, so that a module that is empty on some ranks is reported as a mismatch.
        if next(module.parameters(), None) is None:
            raise_logged(
                log, _C.Error("the module has no parameters, so there is nothing to train.")
            )
        if python_reducer.is_wanted():
            self._adapter.leave_to_compiler(self)

    def _adopt(self, module: nn.Module, device_ids: Any, output_device: Any) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
        self.module = module
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        params = synced_params(module, self.parameters_to_ignore)
        arguments.check_initialized(params)
        self.device = params[0][1].device if params else torch.device("cpu")
        self.device_type = self.device.type
        used = {param.device for _, param in params} or {self.device}
        self.is_multi_device_module = len(used) > 1
        self.device_ids, self.output_device = arguments.devices(device_ids, output_device, used)

    def _start(self) -> None:
        """Give the wrapper its reducer, which communicates nothing until it has to."""
        Joinable.__init__(self)
        self._adapter = ReducerAdapter(self, self._group, self.logger)
        unaveraged.watch(self._adapter)
        registry.add_wrapper(self, self._adapter)

    @property
    def process_group(self) -> dist.ProcessGroup:
        # An unpickled wrapper looks for the default group only when it needs one.
        return groups.resolve(self._group, self.logger)

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup) -> None:
        self._update_process_group(group)

    @property
    def bucket_bytes_cap_default(self) -> bool:
        return not self._bucket_limits

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    # Calls.

    @only_callees_compiled
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))

    # torch's three parts of a forward, which subclasses call and override.

    @only_callees_compiled
    def _pre_forward(self, /, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._adapter.before_call(self, True, (inputs, kwargs))
        if self.device_ids or self.mixed_precision:
            return self._prepare_inputs(inputs, kwargs)
        return inputs, kwargs

    @only_callees_compiled
    def _run_ddp_forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        return self._run(self._modules["module"], inputs, kwargs)

    @only_callees_compiled
    def _post_forward(self, output: Any) -> Any:
        self._adapter.after_call(self, True, output)
        return output

    @only_callees_compiled
    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _active.running.append(self)
        if _torch_attributes["_active_ddp_module"] is not _active:  # torch's wrapper assigns to it
            TorchDDP._active_ddp_module = _active
        try:
            return function(*args, **kwargs)
        except BaseException:
            if self.mixed_precision:  # torch runs no forward hook after Ctrl-C
                _mixed_precision.restore(self.module)
            raise
        finally:
            _active.running.remove(self)
            if _torch_attributes["_active_ddp_module"] is self:
                TorchDDP._active_ddp_module = _active

    @not_compiled
    def _prepare_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.device_ids and (args or kwargs):
            (args,), (kwargs,) = self.to_kwargs(args, kwargs, self.device_ids[0])
        if self.mixed_precision and self.mixed_precision.param_dtype is not None:
            return _mixed_precision.cast_inputs((args, kwargs), self.mixed_precision.param_dtype)  # type: ignore[no-any-return]
        return args, kwargs

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            module = self.__dict__.get("_modules", {}).get("module")
            # A private name such as _orig_mod would make tools take the wrapper for what it wraps.
            if name.startswith("_") or module is None:
                raise
        value = getattr(module, name)
        if attribute_search.may_find_twice(self, value):
            attribute_search.refuse_search(name, sys._getframe(1))
        if not _is_module_method(value):
            return value

        @functools.wraps(value)
        @only_callees_compiled
        def through_wrapper(*args: Any, **kwargs: Any) -> Any:
            self._adapter.before_call(self, False, (args, kwargs))
            output = self._run(value, args, kwargs)
            self._adapter.after_call(self, False, output)
            return output

        return through_wrapper

    def __setattr__(self, name: str, value: Any) -> None:
        if self._forwards(name):
            setattr(self.module, name, value)
        else:
            nn.Module.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if self._forwards(name):
            delattr(self.module, name)
        else:
            nn.Module.__delattr__(self, name)

    def _forwards(self, name: str) -> bool:
        """Whether a write goes to the module, because that is where a read would come from.

        A method is replaced on the wrapper, since its replacement may well call the module's.
        """
        own = self.__dict__
        if (
            name.startswith("_")
            or name in own
            or "_adapter" not in own
            or hasattr(type(self), name)
        ):
            return False
        if any(name in own[kind] for kind in ("_parameters", "_buffers", "_modules")):
            return False
        declared = getattr(type(self.module), name, None)
        if isinstance(declared, property):
            return declared.fset is not None
        return hasattr(self.module, name) and not _is_module_method(getattr(self.module, name))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        for name, module in nn.Module.named_modules(self, *args, **kwargs):
            if module is self and not torch.compiler.is_compiling():
                with attribute_search.visiting(self):
                    yield name, module
            else:
                yield name, module

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        for child in self.children():
            child.apply(fn)
        with attribute_search.visiting(self):
            fn(self)
        return self

    def will_sync_module_buffers(self) -> bool:
        is_wanted = self.require_forward_param_sync and self.forward_sync_buffers
        return is_wanted and bool(self._adapter.tracker.buffers)

    # What a step computes.

    def set_batch_weight(self, weight: SupportsFloat) -> None:
        """Make the next step's gradient ``sum(w * g) / sum(w)`` over ranks.

        ``g`` is all that a rank has accumulated for the step, and ``w`` the weight it set last, or
        1. With the number of samples or tokens that a rank's loss is the mean of, the result is the
        gradient of the mean over everybody's. Call it before the backward that synchronises.
        """
        value = float(weight)
        if not 0 <= value < math.inf:
            raise_logged(
                self.logger, ValueError(f"the weight must be finite and not negative: {value}.")
            )
        self._adapter.set_weight(value)

    def skip_backward(self) -> None:
        """Drop this rank's batch: call it in place of ``backward()``, with or without a forward.

        The rank has weight 0 in the step, loses what it accumulated under ``no_sync()``, and
        receives the mean over the other ranks. If all ranks skip, gradients are None. Inside
        ``no_sync()`` there is no step to take part in, so it does nothing.
        """
        if self.require_backward_grad_sync:
            self._adapter.skip_step(self)

    @property
    def require_manual_backward_finalization(self) -> bool:
        """Whether backward returns without waiting, leaving the rest to ``finalize_backward``."""
        return self._adapter.options.finalizes_manually

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        self._adapter.set_manual_finalization(bool(required))

    @property
    def should_finalize_after_backward(self) -> bool:
        """False if a hook that runs after the last gradient may call ``finalize_backward`` too."""
        adapter = self._adapter
        if not adapter.options.finalizes_manually:
            return False
        is_regular = adapter.reducer.has_rebuilt_plan() and not adapter.stats()["unused_parameters"]
        return self.mixed_precision is not None or not is_regular

    def finalize_backward(self) -> None:
        """Wait for the other ranks, and put the mean in ``.grad``, which is local until then."""
        self._adapter.reducer.finalize()

    def register_comm_hook(self, state: object, hook: Hook) -> None:
        """Let ``hook(state, bucket)`` reduce each bucket, once a step, as torch's method does."""
        self._adapter.set_comm_hook(state, hook)

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A context in which ranks may run different numbers of steps, as torch's method gives."""
        return DDPJoin(
            self,
            self._adapter.start_announcing(),
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        notifier = self._adapter.start_announcing()
        notifier.announces_evaluation, notifier.is_only_joinable = True, False
        return DDPJoinHook(self, self._adapter, kwargs.get("divide_by_initial_world_size", True))

    # Looking in.

    def verify(self) -> None:
        """Check now that all ranks hold the same model, to the last bit of every parameter.

        Every rank must call it, and every rank raises ``MismatchError`` if they differ.
        """
        self._adapter.update(self)
        self._adapter.tracker.resend()
        # Frozen parameters that were never copied from one rank may differ on purpose.
        self._adapter.reducer.verify_values(self._has_shared_state)

    def stats(self) -> dict[str, Any]:
        """This rank's totals so far: times, bytes and unused parameters. Communicates nothing."""
        return self._adapter.stats()

    # Storing.

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load keys that have the ``module.`` prefix, or keys that do not."""
        prefixed = storage.with_prefix(state_dict, self.module)
        return nn.Module.load_state_dict(self, prefixed, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        if (
            self._group is not None
            and self._group is not dist.group.WORLD
            and dist.is_initialized()
        ):
            raise_logged(
                self.logger,
                _C.Error(
                    "only a wrapper on the default process group can be pickled. "
                    "Save ddp.module or ddp.state_dict() instead."
                ),
            )
        return self._packed()

    def _packed(self) -> dict[str, Any]:
        # Only some ranks may have evaluated, and their copies must still agree.
        is_due = self.require_forward_param_sync or self._adapter.buffers.has_evaluated
        return storage.pack({**self.__dict__, "require_forward_param_sync": is_due})

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        nn.Module.__setstate__(self, storage.unpack(state))
        self.logger = Logger()
        self._group = None
        self._start()

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self._packed(), memo))
        duplicate._group = duplicate._adapter.bootstrap.group = self._group
        return duplicate


def _is_module_method(value: Any) -> bool:
    """Whether it is a method of the module, or of one that the module forwards to."""
    if isinstance(value, torch._C.ScriptMethod):
        return True
    bound = inspect.unwrap(value, stop=inspect.ismethod) if inspect.isroutine(value) else None
    return inspect.ismethod(bound) and isinstance(bound.__self__, nn.Module)
